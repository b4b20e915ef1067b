"""Which files differ now from the text that was prefilled."""

from collections.abc import Sequence
from pathlib import Path

from kvtui.corpus.datasets import load_sources
from kvtui.corpus.git import clone_folder
from kvtui.corpus.names import is_git_url, sources_of
from kvtui.corpus.text import Document
from kvtui.corpus.tokens import text_digest
from kvtui.job import Job
from kvtui.messages import Changes, FileSpan


class ChangeFinder:
    """It compares text, so touching or saving in another encoding is no change. Only touched files are read again."""

    def __init__(self, files: Sequence[FileSpan]) -> None:
        self._files = {file.name: file for file in files}
        self._cut_in = next((file.name for file in files if file.cut), None)
        self._verdicts: dict[str, tuple[tuple[int, int | None], str]] = {}

    def among(self, documents: Sequence[Document], job: Job) -> Changes:
        """Where the context was cut, what follows its last file does not count."""
        known = [index for index, document in enumerate(documents) if document.name in self._files]
        reached = documents if self._cut_in is None else documents[: max(known, default=-1) + 1]
        verdicts = {document.name: self._verdict(document, job) for document in reached}
        removed = [name for name in self._files if name not in verdicts]
        changed, added = ([name for name in verdicts if verdicts[name] == kind] for kind in ("changed", "added"))
        return Changes(changed, added, removed)

    def on_disk(self, dataset: str, downloads: Path, job: Job) -> Changes:
        sources = sources_of(dataset)
        clones = {source: clone_folder(source, downloads) for source in sources if is_git_url(source)}
        return self.among(load_sources(sources, clones, job, missing_ok=True).documents, job)

    def _verdict(self, document: Document, job: Job) -> str:
        job.check()
        stamp, before = (document.size, document.modified_ns), self._verdicts.get(document.name)
        if before is None or before[0] != stamp or document.modified_ns is None:
            self._verdicts[document.name] = before = stamp, self._compare(document)
        return before[1]

    def _compare(self, document: Document) -> str:
        if (file := self._files.get(document.name)) is None:
            return "added" if document.has_text() else ""
        blocks, length = [], 0
        for block in document.blocks():
            blocks.append(block)
            if (length := length + len(block)) > file.characters:
                break
        same = text_digest("".join(blocks)[: file.characters]) == file.digest
        return "" if same and (file.cut or length == file.characters) else "changed"
