"""Which files differ now from the text that was prefilled."""

from collections.abc import Sequence
from pathlib import Path

from kvtui.corpus.datasets import as_on_disk
from kvtui.corpus.reading import READER
from kvtui.corpus.text import AS_FOUND, Corpus, Document, ReadOptions, text_digest
from kvtui.job import Job
from kvtui.messages import Changes, FileSpan


class ChangeFinder:
    """It compares text, so touching or saving in another encoding is no change. Only touched files are read again."""

    def __init__(self, files: Sequence[FileSpan], prefilled_ns: int = 0) -> None:
        """With the time of the prefill, it can tell a better reading of a file from a change to it."""
        self._files = {file.name: file for file in files}
        self._cut_in = next((file.name for file in files if file.cut), None)
        self._older_reader_ns = prefilled_ns if any(file.reader < READER for file in files) else 0
        self._verdicts: dict[str, tuple[tuple[int, int] | None, str]] = {}

    def among(self, corpus: Corpus, job: Job) -> Changes:
        """Where the context was cut, what follows its last file does not count."""
        documents = corpus.documents
        known = [index for index, document in enumerate(documents) if document.name in self._files]
        reached = documents if self._cut_in is None else documents[: max(known, default=-1) + 1]
        verdicts = {document.name: self._verdict(document, corpus, job) for document in reached}
        for name in (name for name in self._files if name not in verdicts):
            verdicts[name] = "reread" if self._older_reader_ns and _is_now_skipped(name, corpus) else "removed"
        return Changes(*([name for name in verdicts if verdicts[name] == kind] for kind in Changes.__struct_fields__))

    def on_disk(self, dataset: str, downloads: Path, job: Job, options: ReadOptions = AS_FOUND) -> Changes:
        return self.among(as_on_disk(dataset, downloads, job, options), job)

    def _verdict(self, document: Document, corpus: Corpus, job: Job) -> str:
        job.check()
        status, before = document.status, self._verdicts.get(document.name)
        stamp = status and (status.st_size, status.st_mtime_ns)
        if before is None or before[0] != stamp or status is None:
            verdict = self._compare(document)
            if verdict and self._is_untouched(document, corpus):
                verdict = "reread"
            self._verdicts[document.name] = before = stamp, verdict
        return before[1]

    def _is_untouched(self, document: Document, corpus: Corpus) -> bool:
        """Since an older reader prefilled it. Plain UTF-8 reads as it always did, so there even a move counts."""
        if (status := document.status) is None:
            return False
        is_plain = not (document.converted or any(document.name in names for names in corpus.remarks.values()))
        is_plain = is_plain and document.name not in corpus.skipped
        return max(status.st_mtime_ns, status.st_ctime_ns * is_plain) <= self._older_reader_ns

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


def _is_now_skipped(name: str, corpus: Corpus) -> bool:
    """The file is still there, but the rules for listing files leave it out, or a folder above it."""
    folders = (name[: index + 1] for index, character in enumerate(name) if character == "/")
    return any(each in corpus.skipped for each in (name, *folders))
