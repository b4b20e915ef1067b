"""What `-d` names, as a corpus."""

import os
import stat
from dataclasses import replace
from pathlib import Path

from kvtui.corpus.excludes import EXCLUDED, Excludes
from kvtui.corpus.files import FileReader, cannot_read, read_text
from kvtui.corpus.filters import EVERYTHING, Glob, split_glob, why_by_children, why_by_name
from kvtui.corpus.git import clone, clone_folder, describe_clone, repository_name
from kvtui.corpus.names import WITHOUT_FILES, absolute, as_path, folder_safe, is_git_url, sources_of
from kvtui.corpus.private import ignore_in_git
from kvtui.corpus.squad import FILE as SQUAD_FILE
from kvtui.corpus.squad import load_squad, may_be_squad, parse_squad
from kvtui.corpus.text import AS_FOUND, Corpus, CountTokens, Document, ReadOptions, Skipped
from kvtui.corpus.walk import Found, Walker, display_name
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import BUILT_IN_DATASETS

CHOICES = "Give -d files, folders, globs or a git URL, or one of niah, squad and qdrant."
_UNASKED = "git is missing or will not open {}, so its tracked files and your global ignore rules are not known."
QDRANT = "https://github.com/qdrant/qdrant.git#v1.15.5"
# In sorted order, a short context would hold little but generated gRPC code.
_QDRANT_FIRST = ("lib/segment/src/index/", "lib/segment/src/", "lib/collection/src/", "lib/storage/src/", "src/", "")


class _Missing(KvtuiError):
    """A source names nothing that exists."""


def load_corpus(
    dataset: str,
    budget: int,
    count_tokens: CountTokens,
    downloads: Path,
    job: Job | None = None,
    options: ReadOptions = AS_FOUND,
) -> Corpus:
    """`budget` sizes `niah`; `tokenise` cuts every other text."""
    job = job or Job()
    _require_files(dataset, options)
    if dataset == "niah":
        from kvtui.corpus.niah import load_niah  # with numpy, for which `kvtui text` does not wait

        return load_niah(budget, count_tokens)
    if dataset == "squad":
        corpus = load_squad(downloads)
        ignore_in_git(downloads, (SQUAD_FILE,))
        return corpus
    if dataset == "qdrant":
        return _load_qdrant(downloads, job, options)
    sources = sources_of(dataset)
    if not sources:  # as a path, this would be the current folder
        raise KvtuiError(f"No text was named. {CHOICES}")
    clones = {source: _clone(source, downloads, job) for source in sources if is_git_url(source)}
    corpus = load_sources(sources, clones, job, options)
    for document in corpus.documents:
        job.check()
        if document.has_text():
            return replace(corpus, notes=[*corpus.notes, *(describe_clone(*pair) for pair in clones.items())])
    raise corpus.no_text(display_name(", ".join(sources)))


def check_local(dataset: str, options: ReadOptions = AS_FOUND) -> None:
    """Raises what `load_corpus` would, where that takes no download."""
    _require_files(dataset, options)
    if dataset not in BUILT_IN_DATASETS and not any(map(is_git_url, sources_of(dataset))):
        load_corpus(dataset, 0, len, Path(), options=options)


def _require_files(dataset: str, options: ReadOptions) -> None:
    if dataset in WITHOUT_FILES and options != AS_FOUND:
        raise UsageError(f"{dataset} has no files, so --encoding and --exclude have no effect. Leave them out.")


def refresh_clones(dataset: str, downloads: Path, job: Job) -> None:
    urls = [QDRANT] if dataset == "qdrant" else list(filter(is_git_url, sources_of(dataset)))
    if not urls:
        raise UsageError("--refresh fetches a clone again, and the text has no git URL. Leave it out.")
    for url in urls:
        _clone(url, downloads, job, refresh=True)


def as_on_disk(dataset: str, downloads: Path, job: Job, options: ReadOptions = AS_FOUND) -> Corpus:
    """The files of a text as they are now, with nothing fetched. Sources that are gone are left out."""
    sources = sources_of(dataset)
    clones = {source: clone_folder(source, downloads) for source in sources if is_git_url(source)}
    return load_sources(sources, clones, job, options, missing_ok=True)


def path_of(dataset: str, name: str, downloads: Path, options: ReadOptions = AS_FOUND) -> Path | None:
    """Where the file of this name is. None if it is gone, or never was a file. It lists the text's folders again."""
    if dataset in WITHOUT_FILES:
        return None
    dataset = str(clone_folder(QDRANT, downloads)) if dataset == "qdrant" else dataset
    documents = as_on_disk(dataset, downloads, Job(), options).documents
    return next((Path(each.path) for each in documents if each.name == name and each.path), None)


def load_sources(
    sources: list[str], clones: dict[str, Path], job: Job, options: ReadOptions = AS_FOUND, missing_ok: bool = False
) -> Corpus:
    """A file's name never depends on later sources, so that adding a source keeps the cached prefix valid."""
    reader, excludes = FileReader(options.encoding), Excludes(options.exclude)
    walker = Walker(skipped := reader.skipped, excludes, lambda: job.progress("read", "Listing the files"))
    files: dict[str, Found] = {}  # by path
    titles: list[str] = []
    names: set[str] = set()
    for source in sources:
        if source in BUILT_IN_DATASETS and not os.path.lexists(source):
            raise UsageError(f"{source} is built in, and cannot be joined to other texts. Name it alone.")
        try:
            path, glob = (clones[source], EVERYTHING) if source in clones else _locate(source)
            title = repository_name(source) if source in clones else (path if glob else path.parent).name
            prefix = f"{display_name(title)}/" if titles else ""
            excludes.also_from(path if glob else path.parent, prefix if glob else "")
            if glob is None and len(sources) == 1:
                return _load_file(path, source, reader, excludes)
            # A shell's `*` names folders that nobody chose.
            several = len(sources) > 1 and glob is EVERYTHING and source not in clones
            if why := several and (why_by_name(path.name) or why_by_children({each.name for each in path.iterdir()})):
                skipped[f"{display_name(title)}/"] = why
                continue
            found = _listed(source, path, glob, prefix, walker, skipped)
        except _Missing:
            if not missing_ok:
                raise
            title, found = "", []
        except OSError as error:
            raise cannot_read(source, error) from error
        titles.append(title)
        for file in found:
            if file.path not in files:
                files[file.path] = file = _named_apart(file, names)
                names.add(file.name)
    documents = [document for file in files.values() for document in _documents(file, reader, excludes)]
    first = next(iter(files.values()), None)
    starts_bare = bool(first and first.is_named and documents and documents[0].name == first.name)
    notes = excludes.notes() + [_UNASKED.format(display_name(str(root))) for root in sorted(walker.unasked)]
    return Corpus(folder_safe(titles[0]), documents, [], skipped, True, notes, reader.remarks, starts_bare)


def _documents(file: Found, reader: FileReader, excludes: Excludes, alone: bool = False) -> list[Document]:
    """A sheet can be excluded by itself, or with its file."""
    if excludes.match(file.name):
        reader.skipped[file.name] = EXCLUDED
        return []
    documents = reader.documents(file, alone)
    reader.skipped.update(
        {each.name: EXCLUDED for each in documents if each.name != file.name and excludes.match(each.name)}
    )
    return [document for document in documents if reader.skipped.get(document.name) != EXCLUDED]


def _locate(source: str) -> tuple[Path, Glob | None]:
    """A folder and the glob to match in it, or a file and None. A name that exists is never a pattern."""
    path = as_path(source)
    if os.path.lexists(path):
        return absolute(path), EVERYTHING if os.path.isdir(path) else None  # noqa: PTH112 (never raises)
    if pattern := split_glob(path):
        return absolute(pattern[0]), pattern[1]
    raise _Missing(f"There is no file or folder {display_name(source)}. {CHOICES}")


def _listed(source: str, path: Path, glob: Glob | None, prefix: str, walker: Walker, skipped: Skipped) -> list[Found]:
    if glob is None:
        file = walker.file(display_name(path.name), str(path))
        return [file._replace(is_named=True)] if file else []
    before, found = len(skipped), walker.folder(path, prefix, glob)
    if not found and not glob.matched and len(skipped) == before:
        raise _Missing(f"No file matches {display_name(source)}. {CHOICES}")
    return found


def _named_apart(file: Found, taken: set[str]) -> Found:
    """If its name is taken, prefix it with parent folders until it is unique."""
    if file.name in taken:
        for folder in reversed(Path(file.path).parts[: -file.name.count("/") - 1]):
            file = file._replace(name=f"{display_name(folder)}/{file.name}")
            if file.name not in taken:
                break
    return file


def _load_file(path: Path, source: str, reader: FileReader, excludes: Excludes) -> Corpus:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise KvtuiError(f"{display_name(source)} is a pipe, socket or device. Save its text to a file, and name that.")
    documents = _documents(Found(display_name(path.name), str(path), status, True), reader, excludes, alone=True)
    name, is_plain = folder_safe(path.name), documents and not documents[0].converted
    is_json = is_plain and may_be_squad(next(documents[0].blocks(), ""))
    squad = parse_squad(read_text(path, reader.encoding), name) if is_json else None
    corpus = squad or Corpus(name, documents, skipped=reader.skipped)
    return replace(corpus, notes=excludes.notes(), remarks=reader.remarks)


def _clone(source: str, downloads: Path, job: Job, refresh: bool = False) -> Path:
    return clone(source, downloads, lambda: job.progress("read", f"Cloning {source}"), refresh)


def _load_qdrant(downloads: Path, job: Job, options: ReadOptions) -> Corpus:
    corpus = load_sources([str(_clone(QDRANT, downloads, job) / "**" / "*.rs")], {}, job, options)
    documents = sorted(corpus.documents, key=lambda each: [each.name.startswith(p) for p in _QDRANT_FIRST].index(True))
    return replace(corpus, name="qdrant", documents=documents)
