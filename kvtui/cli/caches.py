"""`kvtui caches`: list the caches, or delete some. It loads no model."""

from datetime import datetime
from typing import Annotated, Any

from cyclopts import Parameter
from rich.cells import cell_len, set_cell_size

from kvtui.cli.console import Reporter, agrees, can_ask, describe_text, print_json
from kvtui.cli.options import PathText, Switch
from kvtui.corpus.names import cache_root
from kvtui.errors import KvtuiError, UsageError
from kvtui.kv import stdin
from kvtui.kv.catalogue import Listed, delete_cache, disk_sizes, list_caches, protect_caches
from kvtui.recording.spool import remove_named_spools
from kvtui.session.environment import default_cache_dir
from kvtui.units import NOT_MEASURED, counted, format_bytes, printable

_HEADINGS = ("Fingerprint", "Tokens", "Size", "Last used", "State", "Model", "Text")
_NUMBERS = ("Tokens", "Size")


def _fingerprints(context: Any) -> dict[str, str]:
    root = cache_root(context["cache_dir"].raw or default_cache_dir())
    return {each.folder.name: printable(each.text) for each in list_caches(root)}


def caches(
    *,
    delete: Annotated[
        list[str] | None, Parameter(consume_multiple=True, negative="", json_list=False, completer=_fingerprints)
    ] = None,
    force: Switch = False,
    cache_dir: PathText | None = None,
    json: Switch = False,
    debug: Switch = False,
) -> None:
    """List the caches, the one used last first, or delete some.

    Parameters
    ----------
    delete
        Delete the caches with these fingerprints, and all that was built from them. Conversations stay.
        `served-prompts` deletes every prompt that `kvtui serve` has stored.
    force
        Delete recordings that lie in a cache's folder without asking.
    cache_dir
        Also KVTUI_CACHE. Default: ./cache if it is kvtui's, else your cache folder.
    json
        One JSON object for each cache that is listed or deleted.
    debug
        Show a traceback on failure.
    """
    if delete == []:
        raise UsageError("--delete takes a fingerprint. `kvtui caches` lists them.")
    if force and not delete:
        raise UsageError("--force has no effect without --delete. Leave it out.")
    root, reporter = cache_root(cache_dir or default_cache_dir()), Reporter()
    protect_caches(root)
    remove_named_spools(root)
    listed = list_caches(root)
    if delete:
        if unknown := [name for name in delete if all(each.folder.name != name for each in listed)]:
            raise KvtuiError(f"There is no cache {unknown[0]} in {root}, so nothing was deleted. See `kvtui caches`.")
        try:
            _delete([each for each in listed if each.folder.name in delete], force, json, reporter)
        finally:
            stdin.remove_unused(root)
    elif json:
        for each in listed:
            print_json(_fields(each))
    elif listed:
        _print_table(listed)
        for each in listed:
            if each.fault:
                reporter.say(each.fault)
        reporter.say(f"{counted(len(listed), 'cache')} in {root}. Delete one with `kvtui caches --delete FINGERPRINT`.")
    else:
        reporter.say(f"There are no caches in {root}. `kvtui -d PATH` makes one.")


def _delete(doomed: list[Listed], force: bool, as_json: bool, reporter: Reporter) -> None:
    """Whatever can be known to stand in the way is found before the first goes."""
    for each in doomed:
        if each.in_use:
            raise KvtuiError(f"A running kvtui has {each.folder.name} open, so nothing was deleted. Close it there.")
        held = f"{each.folder / 'recordings'} holds {counted(each.recordings, 'recording')}"
        if each.recordings and not force and not (can_ask() and agrees(f"{held}. Delete that too?")):
            raise KvtuiError(f"{held}, so nothing was deleted. Move what you want to keep, or add --force.")
    for each in doomed:
        # What a text's cache frees grows as the caches that shared its segments go.
        freed = each.own_size if each.served else disk_sizes(each.folder)[1]
        delete_cache(each.folder)
        reporter.say(f"Deleted {each.folder.name}, the cache of {_text(each)}, which frees {format_bytes(freed)}.")
        if as_json:
            print_json(_fields(each))


def _fields(cache: Listed) -> dict[str, Any]:
    return {
        "fingerprint": cache.folder.name,
        "kind": "served" if cache.served else "text",
        "model": cache.model,
        "dataset": cache.origin.dataset if cache.origin else cache.text,
        "context_tokens": cache.tokens,
        "bytes": cache.size,
        "own_bytes": cache.own_size,
        "folder": str(cache.folder),
        "condition": cache.condition,
        "in_use": cache.in_use,
        "superseded": cache.superseded,
        "last_used": _last_used(cache).isoformat(timespec="seconds"),
    }


def _last_used(cache: Listed) -> datetime:
    return datetime.fromtimestamp(cache.last_used).astimezone()


def _text(cache: Listed) -> str:
    return describe_text(cache.origin.dataset) if cache.origin else cache.text


def _print_table(listed: list[Listed]) -> None:
    """A line for each, never cut or wrapped, so that grep and cut work on it."""
    rows = [_HEADINGS, *map(_row, listed)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(_HEADINGS, row, widths, strict=True)
        print("  ".join(c.rjust(w) if h in _NUMBERS else set_cell_size(c, w) for h, c, w in cells).rstrip())


def _row(cache: Listed) -> tuple[str, ...]:
    tokens = NOT_MEASURED if cache.tokens is None else f"{cache.tokens:,}"
    state = "in use" if cache.in_use else "superseded" if cache.superseded else cache.condition
    when = f"{_last_used(cache):%Y-%m-%d %H:%M}"
    cells = cache.folder.name, tokens, format_bytes(cache.size), when, state, cache.model or NOT_MEASURED, _text(cache)
    return tuple(printable(cell).replace("\n", " ") for cell in cells)
