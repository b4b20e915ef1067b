"""The conversation as the user has it: its branches, its saving, and its going on from one cache to the next.

Undoing, flipping and resuming only move in the tree. The model catches up when it is next needed.
"""

import functools
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from kvtui.chat.citations import Tally
from kvtui.chat.context_text import ContextText
from kvtui.chat.grammar import Allowed
from kvtui.chat.history import ConversationStore
from kvtui.chat.mentions import possible_mentions
from kvtui.chat.notes import change_note, dropped_note
from kvtui.chat.template import AFTER_CONTEXT
from kvtui.chat.tree import Addition, ChatTree, Place, Turn, latest_system, new_id, with_additions
from kvtui.engine.boundary import choose_boundary, last_boundary
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.decode import run_alone
from kvtui.engine.generate import computation_of, prefill_ahead, restore_chat
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.request import ChatTurn, Current, Logprobs, Request
from kvtui.engine.scheduler import Scheduler
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.store import BlockStore
from kvtui.messages import Add, Answered, AnswerStarted, Ask, Finish, Notice, Progress, Settings, ToAdd, Usage
from kvtui.messages.computation import Computation
from kvtui.retrieval.registry import parse_spec
from kvtui.session.additions import AdditionReader
from kvtui.session.chat_context import ChatContextSender, Message
from kvtui.units import counted

WARN_AT = 0.7  # of the room that the window has beside the text
_SHOWN_SYSTEM = 200  # characters of a system prompt, in its note
_ROOM_TO_ASK = 128  # tokens that added files must leave free


class _Open(NamedTuple):
    place: Place
    scheduler: Scheduler
    conversation: ChatSequence
    text: ContextText
    reader: AdditionReader
    joint: str  # between the context and the first question


class _Past(NamedTuple):
    """What the model is to know of the earlier turns. One of the two is empty."""

    computed: list[Computation]  # on this cache, to be held just as they were
    spelled: list[int]  # to be read again, in front of the next question

    @property
    def tokens(self) -> int:
        return len(self.spelled) + sum(len(each.tokens) for each in self.computed)


def _tokens_of(messages: list[Message]) -> list[int]:
    return [token for message in messages for token in message.tokens]


def _with_earlier_copies_named(messages: list[Message]) -> list[Message]:
    """The lines of a file that was read again since may no longer be the file's."""
    latest = {message.file.name: message for message in messages if message.file}
    return [
        each._replace(file=replace(each.file, name=f"earlier {each.file.name}"))
        if each.file and latest[each.file.name] is not each
        else each
        for each in messages
    ]


def _end_of_files(messages: list[Message]) -> int:
    last = max(index for index, message in enumerate(messages) if message.file)
    return sum(len(message.tokens) for message in messages[: last + 1])


class ChatSession:
    def __init__(self, store: ConversationStore | None) -> None:
        self.tree, self._store = ChatTree(), store
        self._saved = BlockStore(store.states, store.warn, "read" if store.read_only else "write") if store else None
        self._blocks = self._saved or BlockStore(Path(), lambda _: None)  # of the turns that moved into the context
        self._open: _Open | None = None
        self._numbered: list[str] = []  # the turns as `Examine` counts them
        self._notes: dict[tuple[str, str], str] = {}  # kept, as the earlier cache may be deleted
        self._warned = False
        self._sender: ChatContextSender | None = None  # made anew for each conversation and each cache

    @property
    def _here(self) -> _Open:
        if self._open is None:
            raise KvtuiError("No text is open.", action="open_text")
        return self._open

    def enter(self, place: Place, scheduler: Scheduler, cache: LoadedContext, text: ContextText) -> ChatSequence:
        """Go on over this cache, unless its text is another."""
        conversation, self._sender = ChatSequence(cache, self._saved, self.start_anew), None
        joint = AFTER_CONTEXT if cache.has_text else cache.template.lead(place.origin.system)
        self._open = _Open(place, scheduler, conversation, text, AdditionReader(cache.template, text.files), joint)
        if not (self.tree.place and self.tree.place.shares_text(place)):
            self.start_anew()
        else:
            self._blocks.switch_to(self.tree.id)  # which frees the blocks in RAM that followed the last cache
        self._move_to(place)
        return self._open.conversation

    def leave(self) -> None:
        self._open = self._sender = None

    def wait_for_files(self) -> None:
        self._blocks.wait()

    def start_anew(self) -> None:
        self.tree, self._numbered, self._warned = ChatTree(self._open.place if self._open else None), [], False
        self._sender = None
        # This waits for the files of the conversation that was left, so that none comes after it is deleted.
        self._blocks.switch_to(self.tree.id)

    def resume(self, conversation: str, job: Job) -> None:
        if self._store is None:
            raise KvtuiError("This run keeps no history, so it has none to go on from. Leave out --no-history.")
        self.tree, self._warned, self._sender = self._store.load(conversation), False, None
        self._blocks.switch_to(self.tree.id)
        self.show(job)

    def undo(self, turn: str | None, job: Job) -> None:
        if self.tree.waiting and turn in (None, self.tree.head):
            note, self.tree.waiting = self.tree.additions[self.tree.waiting[-1]].note, self.tree.waiting[:-1]
            self._moved(job)
            job.notice(f"Undone: {note}")
            return
        before = len(self.tree.path(self.tree.head))
        self.tree.undo(turn)
        self._moved(job)
        undone = counted(before - len(self._numbered), "turn")
        job.notice(f"Undid {undone}, and the next question starts another branch.", action="flip_branch")

    def flip(self, turn: str | None, by: int, job: Job) -> None:
        self.tree.flip(turn, by)
        self._moved(job)

    def trim(self, keep: int | None, question: str, job: Job) -> None:
        tree, path = self.tree, self.tree.path(self.tree.head)
        if keep is None:
            sizes = [
                len(_tokens_of(self._rendered([turn], 0))) for turn in path[tree.dropped + 1 :]
            ]  # at least one goes
            cache = self._here.conversation.text
            room = max(cache.room(len(cache.template.turn(question, True, False)) if question else 0), 0) // 2
            keep = next(count for count in range(len(sizes), -1, -1) if sum(sizes[len(sizes) - count :]) <= room)
        if (dropped := max(len(path) - keep, 0)) == tree.dropped:
            seen = counted(len(path) - dropped, "turn")
            raise KvtuiError(f"The model sees {seen} of this conversation, so there is none to drop.")
        tree.dropped = dropped
        self._moved(job)

    def show(self, job: Job) -> None:
        self._show(self.tree.head, self.tree.dropped, job)

    def window(self) -> Usage:
        tree, here = self.tree, self._here
        used = self._past(tree.head, tree.dropped).tokens + here.reader.tokens(tree.by_ids(tree.waiting))
        return Usage(used, here.conversation.text.room(0))

    def warn_if_filling(self, window: Usage, job: Job) -> None:
        """Once, each time the conversation grows past the mark. A first turn has none before it to drop."""
        seen = len(self.tree.path(self.tree.head)) - self.tree.dropped
        warned, self._warned = self._warned, window.used >= WARN_AT * window.available and seen > 1
        if self._warned and not warned:
            job.notice(
                f"The conversation takes {window.used:,} of the {window.available:,} tokens that the model's window "
                "has beside the text.",
                warning=True,
                action="trim",
            )

    def caught_up(self, settings: Settings, job: Job) -> ChatSequence:
        """Holding those turns in view that were computed on this cache."""
        _, scheduler, conversation, *_ = self._here
        earlier = self._computed(self.tree.path(self.tree.head))
        turn = ChatTurn("", conversation, earlier, (None, 0), "", lambda: (settings, False))
        request = Request([], settings, turn=turn, store=self._blocks, job=job)
        run_alone(scheduler.contexts.runner, restore_chat(request, scheduler.contexts))
        return conversation

    def held_index(self, number: int) -> int:
        """From `Examine`'s count to the model's."""
        if not 0 <= number < len(self._numbered):
            return number  # refused with the other faults of its kind
        held = self._held(self.tree.path(self.tree.head))
        if self._numbered[number] not in held:
            raise KvtuiError(
                "The model no longer holds that answer as it gave it: the context has changed since, as it does when "
                "a long conversation moves into it. Choose a later one."
            )
        return held.index(self._numbered[number])

    def cut_answer(self, turn_id: str | None, settings: Settings) -> list[int]:
        """The tokens of an answer that can be continued."""
        (place, _, conversation, *_), turn = self._here, self.tree.turn(turn_id or "")
        if turn.computation is None or turn.computation.ended:
            raise KvtuiError("That answer was not cut, so there is nothing to continue. Ask for more, or answer again.")
        if turn.answered.finish == "window":
            raise KvtuiError("That answer filled the model's window, so it cannot go on.", action="trim")
        thinking = conversation.text.template.opens_reasoning(settings.thinking)
        if (turn.place.origin.model, turn.thinking) != (place.origin.model, thinking):
            raise KvtuiError("The model or its thinking has changed since that answer. Undo that, or answer again.")
        return turn.computation.answer

    def add(self, command: Add, rereads: bool, settings: Settings, job: Job) -> bool:
        """Files are prefilled now, while the user writes the question. A stop or a failure adds nothing."""
        tree, (place, scheduler, conversation, *_) = self.tree, self._here
        waiting, wanted = tree.by_ids(tree.waiting), [command.files] if command.files else []
        new, notices = self._read(wanted, rereads, tree.head, tree.dropped, waiting, settings, job)
        if system := command.system:
            shown = system[:_SHOWN_SYSTEM] + "…" * (len(system) > _SHOWN_SYSTEM)
            new.append(Addition(new_id(), f"New system prompt: “{shown}”", system=system))
        if any(each.files for each in new):
            past = self._past(tree.head, tree.dropped)
            prompt = past.spelled + _tokens_of(self._files(0, waiting + new, not past.tokens))
            turn = ChatTurn("", conversation, past.computed, (None, 0), "", lambda: (settings, False))
            request = Request(prompt, settings, turn=turn, store=self._blocks, job=job)
            run_alone(scheduler.contexts.runner, prefill_ahead(request, scheduler.contexts))
        if new:
            tree.place, tree.waiting = place, tree.waiting + tree.keep(new)
            self._moved(job)
        for notice in notices:
            job.emit(notice)
        return bool(new or notices)

    def _read(
        self,
        wanted: list[ToAdd],
        rereads: bool,
        parent: str | None,
        dropped: int,
        coming: list[Addition],
        settings: Settings,
        job: Job,
    ) -> tuple[list[Addition], list[Notice]]:
        """What is new for the turn after `parent`, which has the `coming` additions already."""
        reader, cache = self._here.reader, self._here.conversation.text
        held = self.tree.added_in(self.tree.path(parent)[dropped:]) + coming
        if not (wanted or (rereads and held)):
            return [], []
        if not cache.context.saved:
            raise KvtuiError("Nothing can be added to a synthetic cache. Open a text, or use -d none.")
        room = cache.room(self._past(parent, dropped).tokens + reader.tokens(coming)) - _ROOM_TO_ASK
        new, notices = reader.read(wanted, held, rereads, room, settings, job)
        if parse_spec(settings.retriever).needs_fixed_text and any(each.files for each in new):
            text = f"{settings.retriever} searches only the text, so added files are read whole and are not cited."
            notices.append(Notice(text, True, "choose_retriever"))
        return new, notices

    def _additions_for(
        self, command: Ask, parent: str | None, dropped: int, settings: Settings, job: Job
    ) -> tuple[list[Addition], list[Notice]]:
        """A turn that replaces another keeps that one's copies, but for those that the question no longer names."""
        tree = self.tree
        replaced = tree.turn(command.instead_of).added if command.instead_of else ()
        mentions = {"", *possible_mentions(command.prompt)}
        kept = [each for each in tree.by_ids(replaced) if each.mention in mentions]
        kept += [] if command.continues else tree.by_ids(each for each in tree.waiting if each not in replaced)
        named = {each.mention for each in kept if each.mention and each.id in replaced}
        wanted = [each for each in command.add if each.mention not in named]
        new, notices = self._read(wanted, command.rereads, parent, dropped, kept, settings, job)
        return kept + new, notices

    def ask(
        self,
        command: Ask,
        current: Current,
        between_steps: Callable[[], None],
        job: Job,
        to_the_limit: bool,
        allowed: Allowed | None = None,
        logprobs: Logprobs | None = None,
    ) -> Answered:
        (place, scheduler, conversation, *_), tree, (settings, _) = self._here, self.tree, current()
        if tree.place != place:  # it was resumed, and its own cache never opened
            self._move_to(place)
            self.show(job)
        parent, dropped = self._start_of(command)
        added, notices = self._additions_for(command, parent, dropped, settings, job)
        request, past = self._request(command, added, parent, dropped, current, job)
        request.ignore_end, request.allowed = to_the_limit, allowed
        if logprobs:
            request.logprobs, request.on_event = logprobs.alternatives, logprobs.on_event
        if (ids := tree.keep(added)) != tree.waiting or command.instead_of:
            self._show(parent, dropped, job, added)
        for notice in notices:
            job.emit(notice)
        asking = request.turn
        assert asking is not None
        thinking = conversation.text.template.opens_reasoning(settings.thinking)
        note, asked = with_additions(self._note(parent, dropped), added), time.time()

        def so_far(finish: Finish = "stopped") -> Turn:
            answered, computation = Answered(command.prompt, "", [], 0, None, None, 0.0, finish), None
            if report := request.report:
                with report.lock:
                    answered = report.result(command.prompt, finish)
                    computation = computation_of(request) if report.tokens and finish != "undone" else None
            return Turn(asking.id, parent, place, answered, computation, dropped, thinking, note, asked, ids)

        tree.put(so_far())
        siblings = len(tree.children()[parent])
        finish: Finish = "undone"
        try:
            with self._store.following(tree, so_far) if self._store else nullcontext():
                job.emit(AnswerStarted(command.prompt, thinking, asking.id, (siblings, siblings), tree.id))
                if past.spelled:
                    job.emit(Progress("open", asking.label))
                scheduler.run(request, between_steps)
            finish = request.finish_reason or finish
            self._numbered.append(asking.id)
        finally:
            tree.put(turn := so_far(finish))
            if self._store:
                self._store.save(tree, turn)
            job.emit(turn.answered)
        conversation.save_last()
        return turn.answered

    def _request(
        self, command: Ask, added: list[Addition], parent: str | None, dropped: int, current: Current, job: Job
    ) -> tuple[Request, _Past]:
        """Refuses a question that does not fit the window or the arena: now, rather than in mid-answer."""
        (_, _, conversation, text, *_), (settings, _) = self._here, current()
        cache, past, path = conversation.text, self._past(parent, dropped), self.tree.path(parent)
        before = None if past.tokens else path
        question = _tokens_of(self._question(0, command.prompt, added, before, settings.thinking))
        prompt, tokens = past.spelled + question, past.tokens + len(question)
        cache.require_room(past.tokens, len(question))
        cache.warn_if_short_of_room(past.tokens, len(question), settings.max_new_tokens, job)
        messages = functools.cache(lambda: self._messages(path, dropped, past, prompt, added))
        has_files = any(each.files for each in self.tree.added_in(path[dropped:]) + added)
        files_end = _end_of_files(messages()) if has_files else 0
        if not choose_boundary(cache.model, cache, past.computed, prompt, settings, files_end).context:
            reasoning = settings.thinking_budget * (settings.thinking or cache.template.always_thinks)
            longest = tokens + min(settings.max_new_tokens + reasoning, cache.room(tokens))
            cache.pool.get(settings, job).require_room(cache.model.backend.live_capacity(longest))
        said = self._said(path)
        random_state = (said[-1].seed, said[-1].draws) if past.tokens else (None, 0)
        label = "Reading the earlier turns again" if past.spelled else "Reading the question"
        turn = ChatTurn(new_id(), conversation, past.computed, random_state, label, current, files_end)
        sender = self._sender = self._sender or ChatContextSender(text, cache.template)

        def on_start(chat: ChatSequence, _: int) -> Tally:
            moved = chat.boundary.context
            return Tally(sender.send(messages() if moved else [], moved, job))

        return Request(prompt, settings, turn=turn, store=self._blocks, job=job, on_start=on_start), past

    def _messages(
        self, path: list[Turn], dropped: int, past: _Past, prompt: list[int], added: list[Addition]
    ) -> list[Message]:
        """All tokens after the text, up to the end of the new prompt, as questions, added files and answers."""
        numbers = {turn.id: number for number, turn in enumerate(path, 1)}
        turns = [
            (numbers[each.id], self.tree.added_in([self.tree.turn(each.id)]), each.prompt, each.tokens)
            for each in past.computed
        ]
        turns.append((len(path) + 1, added, prompt, prompt))
        # After a trim or a change of cache, the first prompt begins with the turns before it, rendered again.
        messages = self._rendered(path[: turns[0][0] - 1], dropped)
        spelled = len(_tokens_of(messages))
        for number, own, asked, whole in turns:
            files = self._files(number, own, not messages)
            rest, spelled = asked[spelled + len(_tokens_of(files)) :], 0
            messages += [*files, Message(number, "question", rest), Message(number, "answer", whole[len(asked) :])]
        return _with_earlier_copies_named(messages)

    def _files(self, number: int, added: list[Addition], first: bool) -> list[Message]:
        """A turn up to the end of its added files. It is empty if there are none."""
        here = self._here
        if not (files := [message for each in added for message in here.reader.messages(each, number)]):
            return []
        return [Message(number, "question", here.conversation.text.template.before_files(first, here.joint)), *files]

    def _question(
        self, number: int, prompt: str, added: list[Addition], before: list[Turn] | None, thinking: bool
    ) -> list[Message]:
        """`before` is given for the first turn that the model sees. It inherits those turns' system prompt."""
        template, first = self._here.conversation.text.template, before is not None
        if any(prompt == each.mention for each in added if not each.source):  # the paste is the whole question
            prompt = ""
        # It opens the question, as a served one does after a text. The default model mostly ignores a later message.
        if system := latest_system(self.tree.added_in(before or []) + added):
            prompt = f"{system}\n\n{prompt}"
        if files := self._files(number, added, first):
            return [*files, Message(number, "question", template.after_files(prompt, thinking))]
        return [Message(number, "question", template.turn(prompt, first, thinking, self._here.joint))]

    def _start_of(self, command: Ask) -> tuple[str | None, int]:
        """The turn that it follows, and how many of the oldest the model does not see."""
        tree = self.tree
        if command.instead_of is None:
            return tree.head, tree.dropped
        replaced = tree.turn(command.instead_of)
        just_trimmed = tree.head is not None and tree.dropped != tree.turn(tree.head).dropped
        dropped = tree.dropped if just_trimmed else replaced.dropped
        return replaced.parent, min(dropped, len(tree.path(replaced.parent)))

    def _past(self, last: str | None, dropped: int) -> _Past:
        path = self.tree.path(last)
        said = [turn for turn in path if turn.computation]
        if said and said[-1].dropped == dropped and (computed := self._computed(path)):
            return _Past(computed, [])
        return _Past([], _tokens_of(self._rendered(path, dropped)))

    @staticmethod
    def _said(path: list[Turn]) -> list[Computation]:
        return [turn.computation for turn in path if turn.computation]

    def _computed(self, path: list[Turn]) -> list[Computation]:
        """The last turns, back to the one that followed the context. None, if that was another context."""
        places = [turn.place.fingerprint for turn in path if turn.computation]
        if self._open is None or places[-1:] != [self._open.place.fingerprint]:
            return []
        said = self._said(path)
        return said[max(index for index, each in enumerate(said) if each.first) :]

    def _held(self, path: list[Turn]) -> list[str]:
        """The turns whose steps can be run again as they were: those since the context last moved."""
        computed = self._computed(path)
        return [each.id for each in computed[last_boundary(computed).turn :]]

    def _rendered(self, path: list[Turn], dropped: int) -> list[Message]:
        """In this model's template and tokens, without their reasoning."""
        template, messages = self._here.conversation.text.template, list[Message]()
        for number, turn in enumerate(path[dropped:], dropped + 1):
            if turn.computation:
                before = None if messages else path[:dropped]
                messages += self._question(number, turn.answered.prompt, self.tree.added_in([turn]), before, False)
                messages.append(Message(number, "answer", template.answer(turn.reply, False)))
        return messages

    def _move_to(self, place: Place) -> None:
        before, self.tree.place = self.tree.place, place
        if before != place:
            self._save()

    def _moved(self, job: Job) -> None:
        self._save()
        self.show(job)

    def _save(self) -> None:
        if self._store and not self.tree.is_empty:
            self._store.save(self.tree)

    def _show(self, last: str | None, dropped: int, job: Job, coming: list[Addition] | None = None) -> None:
        path = self.tree.path(last)
        self._numbered = [turn.id for turn in path]
        job.emit(self.tree.branch(last, self._note(last, dropped), self._held(path), dropped, coming))

    def _note(self, last: str | None, dropped: int) -> str:
        """What is different for the turn after this one."""
        if last is None or (now := self.tree.place) is None:
            return ""
        before = self.tree.turn(last)
        if (pair := (before.place.fingerprint, now.fingerprint)) not in self._notes:
            self._notes[pair] = change_note(before.place, now)
        return " ".join(filter(None, (self._notes[pair], dropped_note(dropped) if dropped != before.dropped else "")))
