"""The notes in a transcript that say what changed between two turns."""

from contextlib import suppress
from pathlib import Path

from kvtui.chat.tree import Place
from kvtui.corpus.names import sources_of
from kvtui.errors import KvtuiError
from kvtui.kv.manifest import read_manifest
from kvtui.units import counted

NAMED_FILES = 3


def change_note(before: Place, now: Place) -> str:
    """Describe what differs between two caches. The note is empty if they are the same."""
    if before.fingerprint == now.fingerprint:
        return ""
    old, new, changes = before.origin, now.origin, []
    if (old.model, old.weights, old.dtype) != (new.model, new.weights, new.dtype):
        changes.append(f"The model is now {', '.join(filter(None, (new.model, new.weights, new.dtype)))}.")
    if old.system != new.system:
        changes.append("The system prompt has changed.")
    if not before.shares_text(now):
        changes.append(f"The text is now {', '.join(sources_of(new.dataset))}.")
    elif files := _changed_files(before, now):
        changes.append(f"The text was updated: {files}.")
    return f"{' '.join(changes) or 'The text was read again.'} The conversation goes on."


def dropped_note(dropped: int) -> str:
    if not dropped:
        return "From here the model sees every turn again."
    return f"From here the model no longer sees the first {'turn' if dropped == 1 else counted(dropped, 'turn')}."


def _digests(place: Place) -> dict[str, str] | None:
    with suppress(KvtuiError):
        if manifest := read_manifest(Path(place.folder)):
            return {file.name: file.digest for file in manifest.files}
    return None


def _changed_files(before: Place, now: Place) -> str:
    old, new = _digests(before), _digests(now)
    if old is None or new is None:
        return ""
    found = [f"{name} {'changed' if name in old else 'added'}" for name in new if old.get(name) != new[name]]
    found += [f"{name} removed" for name in old if name not in new]
    more = len(found) - NAMED_FILES
    return ", ".join(found[:NAMED_FILES]) + f", and {more:,} more" * (more > 0)
