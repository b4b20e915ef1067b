"""SQuAD's development set, and any file in its format."""

import json
import os
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct

from kvtui.corpus.decoding import decode_text
from kvtui.corpus.files import read_text
from kvtui.corpus.private import make_folders
from kvtui.corpus.text import Corpus, Document, Question
from kvtui.errors import KvtuiError
from kvtui.units import printable

URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v1.1.json"
FILE = "squad-dev-v1.1.json"
TIMEOUT_S = 30.0


class _Answer(Struct):
    text: str


class _Asked(Struct):
    question: str
    answers: list[_Answer] = []
    is_impossible: bool = False


class _Paragraph(Struct):
    context: str
    qas: list[_Asked]


class _Article(Struct):
    paragraphs: list[_Paragraph]
    title: str | None = None


class _Squad(Struct):
    data: list[_Article]


def is_downloaded(downloads: Path) -> bool:
    return os.path.lexists(downloads / FILE)


def load_squad(downloads: Path) -> Corpus:
    path = downloads / FILE
    corpus = parse_squad(read_text(path), "squad") if is_downloaded(downloads) else _download(path)
    if corpus is None:
        raise KvtuiError(f"{path} is damaged: it is not SQuAD-format JSON. Delete it to download it again.")
    return corpus


def may_be_squad(start: str) -> bool:
    """From a file's first block, so that other JSON is never parsed whole."""
    return start.lstrip().startswith("{") and all(f'"{key}"' in start for key in ("data", "paragraphs", "qas"))


def parse_squad(text: str, name: str) -> Corpus | None:
    """One document for each article and one line for each paragraph. None for any other text."""
    try:
        articles = msgspec.convert(json.loads(text), _Squad).data
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    documents: dict[str, Document] = {}
    questions = []
    for number, article in enumerate(articles, 1):
        title = _one_line(article.title or "") or f"article {number}"
        while title in documents:  # questions find their document by name
            title += f" ({number})"
        documents[title] = Document.of(title, "".join(f"{_one_line(p.context)}\n" for p in article.paragraphs))
        for line, paragraph in enumerate(article.paragraphs, 1):
            for asked in paragraph.qas:
                answers = tuple(dict.fromkeys(_one_line(answer.text) for answer in asked.answers))
                if answers and not asked.is_impossible:
                    questions.append(Question(_one_line(asked.question), answers, title, line, "squad"))
    return Corpus(name, list(documents.values()), questions) if documents else None


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _download(path: Path) -> Corpus:
    import httpx

    way_out = f"Check the network, or fetch it elsewhere and save it as {path}."
    try:
        data = httpx.get(URL, timeout=TIMEOUT_S, follow_redirects=True).raise_for_status().content
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise KvtuiError(f"Could not download SQuAD from {URL}: {cause}. {way_out}") from error
    if (corpus := parse_squad(decode_text(data) or "", "squad")) is None:  # a network's sign-in page, for one
        raise KvtuiError(f"{URL} answered with something other than SQuAD. {way_out}")
    try:
        make_folders(path.parent)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            Path(scratch, FILE).write_bytes(data)
            Path(scratch, FILE).replace(path)
    except OSError as error:
        way_out = "Choose another folder with --cache-dir."
        raise KvtuiError(f"Could not save SQuAD as {path}: {error.strerror or error}. {way_out}") from error
    return corpus
