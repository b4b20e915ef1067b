"""A small versioned JSON file of the user's. One that cannot be understood is never written over."""

import errno
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from kvtui.errors import KvtuiError
from kvtui.store.drafts import appearing

VERSION = 1
_LOCK_S = 2
Fields = dict[str, Any]


class UserFile:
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

    def change(self, edit: Callable[[Fields], Fields]) -> None:
        """`edit` is given what the file holds by then, so that two running apps both keep their changes."""
        self._writer.submit(self._change, edit)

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

    def _change(self, edit: Callable[[Fields], Fields]) -> None:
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
        except OSError as error:
            self.report(str(self._cannot_save(path, error)))
        except KvtuiError as error:
            self.report(str(error))

    def _cannot_save(self, path: Path, error: OSError) -> KvtuiError:
        return KvtuiError(
            f"Cannot save {self.path}: {error.strerror or 'another kvtui holds it'}. What it held is kept, and changes "
            "last until you quit. Make room or allow writing there, or name another folder in KVTUI_HOME."
        )
