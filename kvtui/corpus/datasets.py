"""What `-d` names, as a corpus."""

import os
import re
import stat
import unicodedata
from pathlib import Path

from kvtui.corpus.files import cannot_read, file_document, folder_documents
from kvtui.corpus.niah import load_niah
from kvtui.corpus.squad import load_squad, may_be_squad, parse_squad
from kvtui.corpus.text import Corpus, CountTokens
from kvtui.corpus.walk import display_name
from kvtui.errors import KvtuiError

CHOICES = "Give -d a text file, a folder, niah or squad."
LONGEST_NAME = 64  # bytes
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def load_corpus(dataset: str, budget: int, count_tokens: CountTokens, downloads: Path) -> Corpus:
    """`budget` sizes `niah`; `tokenise` cuts every other text."""
    if dataset == "niah":
        return load_niah(budget, count_tokens)
    if dataset == "squad":
        return load_squad(downloads)
    if not dataset.strip():  # as a path, this would be the current folder
        raise KvtuiError(f"No text was named. {CHOICES}")
    shown = display_name(dataset)
    try:
        corpus = _load_path(Path(os.path.expanduser(dataset)), shown)  # noqa: PTH111 (Path's raises on "~draft.txt")
    except (FileNotFoundError, NotADirectoryError):
        raise KvtuiError(f"There is no file or folder {shown}. {CHOICES}") from None
    except OSError as error:
        raise cannot_read(dataset, error) from error
    if not any(next(document.blocks(), "") for document in corpus.documents):
        raise corpus.no_text(shown)
    return corpus


def folder_safe(name: str) -> str:
    """Letters and digits of any script stay. Two texts may share a name, since the fingerprint tells them apart."""
    name = unicodedata.normalize("NFC", name)
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" or c in "._" else "-" for c in name)
    short = re.sub("-+", "-", kept).strip(".-").encode()[:LONGEST_NAME].decode(errors="ignore").rstrip(".-")
    return f"_{short}" if WINDOWS_DEVICE.fullmatch(short) else short or "text"


def _load_path(path: Path, shown: str) -> Corpus:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        skipped: list[tuple[str, str]] = []
        return Corpus(folder_safe(path.resolve().name), folder_documents(path, skipped), skipped=skipped)
    if not stat.S_ISREG(mode):
        raise KvtuiError(f"{shown} is a pipe, socket or device. Save its text to a file, and name that.")
    name, document = folder_safe(path.name), file_document(path)
    squad = parse_squad(document.read(), name) if may_be_squad(next(document.blocks(), "")) else None
    return squad or Corpus(name, [document])
