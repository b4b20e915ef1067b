"""The settings and prompts that the app keeps between runs. Pipes, `eval` and `bench` never read them."""

import errno
import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvtui.errors import IndexRefused, KvtuiError, UsageError
from kvtui.kv.atomic import appearing
from kvtui.messages import Sampling, Settings
from kvtui.retrieval.indexes.qdrant.address import server_url
from kvtui.retrieval.registry import parse_spec
from kvtui.units import printable

VERSION = 1
_LOCK_S = 2
Fields = dict[str, Any]
KEPT = (
    *Sampling.__struct_fields__,
    *("retriever", "n_retrieved", "n_given", "tolerance", "hnsw_ef", "max_new_tokens", "thinking", "tailm_check"),
    *("kv_stream", "arena", "resident_tokens", "url", "thinking_budget"),
)
MAX_PROMPTS = 500
MAX_CHARACTERS = 10_000  # a longer prompt can be recalled until the app is left


class UserFile:
    """A small versioned JSON file. One that cannot be understood is never overwritten."""

    def __init__(self, path: Path, check: Callable[[Fields], object]) -> None:
        """`check` raises for fields that this version cannot use."""
        self.path, self._check = path, check
        self.troubles: list[str] = []
        self.warn: Callable[[str], object] = lambda trouble: None  # called on any thread, once for each
        self._writer = ThreadPoolExecutor(1, "kvtui-user-file")  # beside a prefill, a flush can take seconds

    def read(self) -> Fields:
        try:
            return self._read()
        except KvtuiError as error:
            self.report(str(error))
            return {}

    def change(self, edit: Callable[[Fields], Fields]) -> "Future[bool]":
        """`edit` is given what the file holds by then, so that two running apps both keep their changes."""
        return self._writer.submit(self._change, edit)

    def report(self, trouble: str) -> None:
        if trouble not in self.troubles:
            self.troubles.append(trouble)
            self.warn(trouble)

    def close(self) -> None:
        self._writer.shutdown()

    def _read(self) -> Fields:
        unused = "It is left as it is, and neither used nor saved to until you"
        try:
            fields = msgspec.json.decode(self.path.read_bytes(), type=Fields)
            if (version := msgspec.convert(fields.get("version"), int)) <= VERSION:
                self._check(fields)
                return fields
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise KvtuiError(f"Cannot read {self.path}: {error.strerror}. {unused} make it readable.") from error
        except (ValueError, KvtuiError) as error:
            raise KvtuiError(f"{self.path} is damaged ({error}). {unused} mend or delete it.") from error
        raise KvtuiError(f"{self.path} has format {version}, and this kvtui reads {VERSION}. {unused} update kvtui.")

    def _change(self, edit: Callable[[Fields], Fields]) -> bool:
        """Apply the edit to the file, and return whether it was saved."""
        from filelock import FileLock  # the first window should not wait for it

        path = Path(os.path.realpath(self.path))  # a link into the user's dotfiles stays a link
        try:
            if path.exists() and not os.access(path, os.W_OK):  # a rename would replace it all the same
                raise PermissionError(errno.EACCES, "It is read-only")
            with FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=_LOCK_S):
                fields = edit(self._read() | {"version": VERSION})
                with appearing(path, self._cannot_save) as draft:
                    draft.touch(0o600)  # prompts can be private
                    draft.write_bytes(msgspec.json.format(msgspec.json.encode(fields)) + b"\n")
            return True
        except OSError as error:
            self.report(str(self._cannot_save(path, error)))
        except KvtuiError as error:
            self.report(str(error))
        return False

    def _cannot_save(self, path: Path, error: OSError) -> KvtuiError:
        return KvtuiError(
            f"Cannot save {self.path}: {error.strerror or 'another kvtui holds it'}. What it held is kept, and changes "
            "last until you quit. Make room or allow writing there, or name another folder in KVTUI_HOME."
        )


class Display(Struct, frozen=True):
    theme: str | None = None
    live: bool = True
    inspector: bool = True
    view: str = ""


def _parse(fields: Fields) -> tuple[dict[str, Any], Display]:
    names = [name for name in KEPT if name in fields]
    settings = msgspec.convert({name: fields[name] for name in names}, Settings)
    return {name: getattr(settings, name) for name in names}, msgspec.convert(fields, Display)


def _holds_no_secret(url: str) -> bool:
    try:
        return bool(server_url(Settings(url=url)))
    except IndexRefused:
        return False


class Preferences:
    """The settings changed in the app. Flags, secrets and what belongs to one cache are not kept."""

    def __init__(self, path: Path) -> None:
        self.file = UserFile(path, _parse)
        self._saved, self.display = _parse(self.file.read())
        self.restored: Collection[str] = ()  # the settings that `applied_to` took from the file

    def applied_to(self, settings: Settings, named: Collection[str]) -> Settings:
        """Apply the saved settings, except those `named` by flags and a server from the environment."""
        saved = {name: value for name, value in self._saved.items() if name not in named}
        if settings.url:
            saved.pop("url", None)
        try:
            parse_spec(saved.get("retriever", settings.retriever))
        except UsageError:  # it came from a script or a plugin that this start lacks
            lacking = saved.pop("retriever")[:40]
            self.file.report(f"The saved retriever, {lacking!r}, is not known here. Running {settings.retriever}.")
        self.restored = saved.keys()
        return settings.choosing(**saved)

    def keep(self, changes: dict[str, Any]) -> None:
        kept = {name: value for name, value in changes.items() if name in (*KEPT, *Display.__struct_fields__)}
        if kept.get("url") and not _holds_no_secret(kept["url"]):
            del kept["url"]
        if kept:
            self.file.change(lambda fields: fields | kept)


def _prompts(fields: Fields) -> list[str]:
    return msgspec.convert(fields.get("prompts", []), list[str])


def without(prompts: Iterable[str], questions: Iterable[str]) -> list[str]:
    """Remove these questions from the prompts. A prompt that begins with `//` matches without its first slash."""
    gone = {printable(question).strip() for question in questions}
    return [each for each in prompts if printable(each[each.startswith("//") :]).strip() not in gone]


class History:
    def __init__(self, path: Path) -> None:
        self.file = UserFile(path, _prompts)
        self.prompts = [printable(prompt) for prompt in _prompts(self.file.read())]  # the oldest first

    def keep(self, prompt: str) -> None:
        def with_it_last(fields: Fields) -> Fields:
            others = [each for each in _prompts(fields) if each != prompt]
            return fields | {"prompts": [*others, prompt][-MAX_PROMPTS:]}

        if len(prompt) <= MAX_CHARACTERS:
            self.file.change(with_it_last)

    def forget(self, questions: Collection[str]) -> None:
        """Remove these questions from the history, and wait until the file is written."""
        self.prompts = without(self.prompts, questions)
        if not self.file.change(lambda fields: fields | {"prompts": without(_prompts(fields), questions)}).result():
            raise KvtuiError(f"{self.file.path} cannot be changed, so it may still hold the questions. Delete it.")
