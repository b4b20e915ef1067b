"""Reads files and pastes into a conversation, by the rules of -d, and turns them into tokens that know their lines."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from kvtui.chat.template import ChatTemplate
from kvtui.chat.tree import AddedFile, Addition, latest_sources, new_id
from kvtui.corpus.changes import ChangeFinder
from kvtui.corpus.datasets import CHOICES, as_on_disk, load_corpus
from kvtui.corpus.filters import PRIVATE_KEY
from kvtui.corpus.names import downloads_folder, is_utf8, sources_of
from kvtui.corpus.reading import READER
from kvtui.corpus.secrets import is_secret_name, is_secret_path
from kvtui.corpus.text import Corpus, Document, ReadOptions, skip_summary, some_of
from kvtui.corpus.tokens import TokenisedText, text_digest, tokenise
from kvtui.corpus.walk import display_name
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import AddedSource, Changes, FileSpan, Notice, Passage, Settings, ToAdd
from kvtui.session.chat_context import Message
from kvtui.units import counted

_LONG_TOKEN = 32  # characters. Reading stops where even such tokens would not fit


class AdditionReader:
    """For one model's tokens, beside one text."""

    def __init__(self, template: ChatTemplate, text_files: list[FileSpan]) -> None:
        self._template, self._text_names = template, {file.name for file in text_files}
        self._messages: dict[str, list[Message]] = {}

    def messages(self, addition: Addition, turn: int = 0) -> list[Message]:
        """One for each file, with its heading."""
        if addition.id not in self._messages:
            self._messages[addition.id] = self._split(self._tokenise(addition.files, 2**31)) if addition.files else []
        return [message._replace(turn=turn) for message in self._messages[addition.id]]

    def tokens(self, additions: list[Addition]) -> int:
        return sum(len(message.tokens) for each in additions for message in self.messages(each))

    def read(
        self, wanted: list[ToAdd], held: list[Addition], rereads: bool, room: int, settings: Settings, job: Job
    ) -> tuple[list[Addition], list[Notice]]:
        """What is new beside the `held` additions, within `room` tokens. With `rereads`, changed files count."""
        found, notices = list[Addition](), list[Notice]()
        downloads, options = downloads_folder(settings.cache_dir), ReadOptions.of(settings)

        def take(asked: ToAdd, mention: str, corpus: Corpus) -> None:
            warnings = _check_for_secrets(asked, corpus) if asked.paths else []
            if addition := self._addition(asked, corpus, [*held, *found], room - self.tokens(found), job):
                found.append(structs.replace(addition, mention=mention))
            elif not asked.mention:
                notices.append(Notice(f"The conversation already has {_title(asked)}, unchanged."))
            skips = [skip_summary(corpus.all_skipped())] if corpus.skipped else []
            remarks = replace(corpus, notes=[]).all_notes()  # an --exclude need not match here
            notices.extend([*warnings, *map(Notice, skips + remarks)])

        for source in latest_sources(held) * rereads:
            try:
                corpus = as_on_disk(source.asked.paths, downloads, job, options)
                if ChangeFinder(source.files).among(corpus, job) != Changes():
                    job.progress("read", f"Reading {_title(source.asked)}")
                    take(source.asked, "", corpus)
            except KvtuiError as error:  # or a log that has outgrown the window would end the conversation
                text = f"The conversation keeps its earlier copy of {_title(source.asked)}, which has changed. {error}"
                notices.append(Notice(text, True))
        for asked in wanted:
            job.progress("read", f"Reading {_title(asked)}")
            take(asked, asked.mention, _corpus_of(asked, downloads, options, job))
        return found, notices

    def _addition(self, asked: ToAdd, corpus: Corpus, held: list[Addition], room: int, job: Job) -> Addition | None:
        """Without the files that the conversation has already. None if there is nothing new to read or to watch."""
        too_long = KvtuiError(
            f"{_title(asked)} has more than the {counted(max(room, 0), 'token')} that the model's window has left, so "
            "nothing was added. Add fewer files, drop the oldest turns, or start a new conversation."
        )
        known = {file.name: file for each in held for file in each.files}
        paths = {name: path for each in held if each.source for name, path in each.source.paths.items()}
        files, seen, own_paths, left = [], [], {}, room * _LONG_TOKEN
        for document in corpus.documents:
            name, blocks, length = self._name(document, asked.folder, paths), [], 0
            for block in document.blocks():
                job.check()
                blocks.append(block)
                if (length := length + len(block)) > left + sum(map(len, known[name].blocks if name in known else ())):
                    raise too_long
            if not length:
                continue
            seen.append(FileSpan(document.name, 0, length, text_digest("".join(blocks)), reader=READER))
            if document.path:
                paths[name] = own_paths[name] = document.path
            if (file := AddedFile(name, blocks if document.paged else ["".join(blocks)], document.paged)) != known.get(
                name
            ):
                files.append(file)
                left -= length
        own_paths = {name: path for name, path in own_paths.items() if is_utf8(path)}  # no other can be saved
        source = None if asked.paste else AddedSource(asked, seen, own_paths)
        watched = {each.asked.paths: each.files for each in latest_sources(held)}
        if not files and (source is None or watched.get(asked.paths) == seen):
            return None
        addition_id = new_id()
        if not files:
            gone = f"{_title(asked)} has changed, but has nothing new. The conversation keeps what it has read."
            note = gone if asked.paths in watched else f"The conversation already has {_title(asked)}."
            return Addition(addition_id, note, [], source)
        if room < 1 or (text := self._tokenise(files, room)).left_out:
            raise too_long
        self._messages[addition_id] = messages = self._split(text)
        verb = "Read again" if all(file.name in known for file in files) else "Added"
        size = counted(sum(len(message.tokens) for message in messages), "token")
        note = f"{verb} {some_of([file.name for file in files], 3)}: {size}."
        return Addition(addition_id, note, files, source)

    def _name(self, document: Document, folder: str, paths: dict[str, str]) -> str:
        """Its path from the working folder if it lies there, or else its name under -d. No two files share one."""
        if document.path is None:
            return document.name
        path = Path(document.path)
        sheet = document.name.rpartition("/")[2].removeprefix(display_name(path.name))
        names = [document.name]
        if path.is_relative_to(folder):
            names = [relative := display_name(path.relative_to(folder).as_posix()) + sheet, f"./{relative}"]
        free = (name for name in names if name not in self._text_names and paths.get(name, str(path)) == str(path))
        return next(free, display_name(str(path)) + sheet)

    def _tokenise(self, files: list[AddedFile], budget: int) -> TokenisedText:
        documents = [Document(file.name, 0, partial(_blocks, file), file.paged) for file in files]
        return tokenise(Corpus("the added files", documents, may_grow=True), self._template.encode, budget)

    def _split(self, text: TokenisedText) -> list[Message]:
        """A last heading tells the model where the files end and the question begins."""
        gap = "\n" * (not text.characters.endswith("\n"))
        closing, _ = self._template.encode(f"{gap}=== end of {text.files[-1].name} ===\n\n")
        spelled, spelled_ends = self._template.spelling(closing)
        ids, characters = text.ids.tolist() + closing, text.characters + spelled
        ends = np.concatenate([[0], text.ends, len(text.characters) + spelled_ends]).astype("<i4")
        lines, messages = np.pad(text.lines, (0, len(closing))).astype("<i4"), []
        for file, stop in zip(text.files, [*(file.start for file in text.files[1:]), len(ids)], strict=True):
            own = ends[file.start : stop + 1]
            spelling = characters[own[0] : own[-1]], (own[1:] - own[0]).tobytes(), lines[file.start : stop].tobytes()
            messages.append(Message(0, "question", ids[file.start : stop], file, Passage(0, *spelling)))
        return messages


def _blocks(file: AddedFile) -> Iterator[str]:
    return iter(file.blocks)


def _title(asked: ToAdd) -> str:
    if asked.paste:
        return asked.mention.removeprefix("@")
    paths = (path.removeprefix(asked.folder + os.sep) for path in sources_of(asked.paths))
    return some_of(list(map(display_name, paths)), 3)


def _corpus_of(asked: ToAdd, downloads: Path, options: ReadOptions, job: Job) -> Corpus:
    if asked.paste:
        return Corpus("", [Document.of(_title(asked), asked.paste)])
    try:
        return load_corpus(asked.paths, 0, len, downloads, job, options)
    except KvtuiError as error:  # its way out is worded for -d
        reason = str(error).replace(CHOICES, "Check the path.").replace(", or use -d niah", "")
        raise KvtuiError(reason.replace(asked.folder + os.sep, "")) from error


def _check_for_secrets(asked: ToAdd, corpus: Corpus) -> list[Notice]:
    """-d reads a secret that is named alone, and so does /add. A mention may be an accident, or another's words."""
    first, *others = sources_of(asked.paths)
    paths = Path(first), Path(os.path.realpath(first))
    below = [path.relative_to(asked.folder) if path.is_relative_to(asked.folder) else path for path in paths]
    is_secret = (
        any(is_secret_name(part) for path in below for part in path.parts)
        or any(is_secret_path(path.as_posix()) for path in (*below, *(Path(*path.parts[-2:]) for path in paths)))
        or any(PRIVATE_KEY.search(next(each.blocks(), "")) for each in corpus.documents[:1])
    )
    if others or not is_secret:
        return []
    if asked.mention:
        raise KvtuiError(
            f"{_title(asked)} may hold secrets, so @ does not read it. Leave out the @, or add it by itself, "
            "with /add or --add."
        )
    return [Notice(f"{_title(asked)} may hold secrets. A saved conversation keeps a copy until you delete it.", True)]
