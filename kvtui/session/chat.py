"""The conversation as the user has it: its branches, its saving, and its going on from one cache to the next.

Undoing, flipping and resuming only move in the tree. The model catches up when it is next needed.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from kvtui.chat.citations import Tally
from kvtui.chat.context_text import ContextText
from kvtui.chat.grammar import Allowed
from kvtui.chat.history import ConversationStore
from kvtui.chat.notes import change_note, dropped_note
from kvtui.chat.tree import ChatTree, Place, Turn, new_id
from kvtui.engine.boundary import choose_boundary, last_boundary
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.decode import run_alone
from kvtui.engine.generate import computation_of, restore_chat
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.request import ChatTurn, Current, Logprobs, Request
from kvtui.engine.scheduler import Scheduler
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.store import BlockStore
from kvtui.messages import Answered, AnswerStarted, Ask, Finish, Progress, Settings, Usage
from kvtui.messages.computation import Computation
from kvtui.session.chat_context import ChatContextSender, Message
from kvtui.units import counted

WARN_AT = 0.7  # of the room that the window has beside the text


class _Open(NamedTuple):
    place: Place
    scheduler: Scheduler
    conversation: ChatSequence
    text: ContextText


class _Past(NamedTuple):
    """What the model is to know of the earlier turns. One of the two is empty."""

    computed: list[Computation]  # on this cache, to be held just as they were
    spelled: list[int]  # to be read again, in front of the next question

    @property
    def tokens(self) -> int:
        return len(self.spelled) + sum(len(each.tokens) for each in self.computed)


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
        self._open = _Open(place, scheduler, conversation, text)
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
            sizes = [len(self._spell([turn])) for turn in path[tree.dropped + 1 :]]  # at least one goes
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
        return Usage(self._past(self.tree.head, self.tree.dropped).tokens, self._here.conversation.text.room(0))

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
        _, scheduler, conversation, _ = self._here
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
        (place, _, conversation, _), turn = self._here, self.tree.turn(turn_id or "")
        if turn.computation is None or turn.computation.ended:
            raise KvtuiError("That answer was not cut, so there is nothing to continue. Ask for more, or answer again.")
        if turn.answered.finish == "window":
            raise KvtuiError("That answer filled the model's window, so it cannot go on.", action="trim")
        thinking = conversation.text.template.opens_reasoning(settings.thinking)
        if (turn.place.origin.model, turn.thinking) != (place.origin.model, thinking):
            raise KvtuiError("The model or its thinking has changed since that answer. Undo that, or answer again.")
        return turn.computation.answer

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
        (place, scheduler, conversation, _), tree, (settings, _) = self._here, self.tree, current()
        if tree.place != place:  # it was resumed, and its own cache never opened
            self._move_to(place)
            self.show(job)
        parent, dropped = self._start_of(command)
        request, past = self._request(command, parent, dropped, current, job)
        request.ignore_end, request.allowed = to_the_limit, allowed
        if logprobs:
            request.logprobs, request.on_event = logprobs.alternatives, logprobs.on_event
        if command.instead_of:
            self._show(parent, dropped, job)
        asking = request.turn
        assert asking is not None
        thinking = conversation.text.template.opens_reasoning(settings.thinking)
        note, asked = self._note(parent, dropped), time.time()

        def so_far(finish: Finish = "stopped") -> Turn:
            answered, computation = Answered(command.prompt, "", [], 0, None, None, 0.0, finish), None
            if report := request.report:
                with report.lock:
                    answered = report.result(command.prompt, finish)
                    computation = computation_of(request) if report.tokens and finish != "undone" else None
            return Turn(asking.id, parent, place, answered, computation, dropped, thinking, note, asked)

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
        self, command: Ask, parent: str | None, dropped: int, current: Current, job: Job
    ) -> tuple[Request, _Past]:
        """Refuses a question that does not fit the window or the arena: now, rather than in mid-answer."""
        (_, _, conversation, text), (settings, _) = self._here, current()
        cache, past = conversation.text, self._past(parent, dropped)
        question = cache.template.turn(command.prompt, not past.tokens, settings.thinking)
        prompt, tokens = past.spelled + question, past.tokens + len(question)
        cache.require_room(past.tokens, len(question))
        cache.warn_if_short_of_room(past.tokens, len(question), settings.max_new_tokens, job)
        if not choose_boundary(cache.model, cache, past.computed, prompt, settings).context:
            reasoning = settings.thinking_budget * (settings.thinking or cache.template.always_thinks)
            longest = tokens + min(settings.max_new_tokens + reasoning, cache.room(tokens))
            cache.pool.get(settings, job).require_room(cache.model.backend.live_capacity(longest))
        said = self._said(self.tree.path(parent))
        random_state = (said[-1].seed, said[-1].draws) if past.tokens else (None, 0)
        label = "Reading the earlier turns again" if past.spelled else "Reading the question"
        turn = ChatTurn(new_id(), conversation, past.computed, random_state, label, current)
        sender = self._sender = self._sender or ChatContextSender(text, cache.template)

        def on_start(chat: ChatSequence, _: int) -> Tally:
            moved = chat.boundary.context
            return Tally(sender.send(self._messages(parent, dropped, past, prompt) if moved else [], moved, job))

        return Request(prompt, settings, turn=turn, store=self._blocks, job=job, on_start=on_start), past

    def _messages(self, parent: str | None, dropped: int, past: _Past, prompt: list[int]) -> list[Message]:
        """All tokens after the text, up to the end of the new prompt, as questions and answers."""
        path, messages = self.tree.path(parent), list[Message]()
        numbers = {turn.id: number for number, turn in enumerate(path, 1)}
        for each in past.computed:
            messages.append(Message(numbers[each.id], "question", each.prompt))
            messages.append(Message(numbers[each.id], "answer", each.tokens[len(each.prompt) :]))
        first, *rest = [*messages, Message(len(path) + 1, "question", prompt)]
        # After a trim or a change of cache, the first prompt begins with the turns before it, rendered again.
        earlier = self._rendered(path[: first.turn - 1], dropped)
        own = first.tokens[sum(len(each.tokens) for each in earlier) :]
        return [*earlier, first._replace(tokens=own), *rest]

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
        return _Past([], self._spell(path[dropped:]))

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

    def _spell(self, turns: list[Turn]) -> list[int]:
        """In this model's template and tokens, without their reasoning."""
        return [token for message in self._rendered(turns, 0) for token in message.tokens]

    def _rendered(self, path: list[Turn], dropped: int) -> list[Message]:
        template, messages = self._here.conversation.text.template, list[Message]()
        for number, turn in enumerate(path[dropped:], dropped + 1):
            if turn.computation:
                messages.append(Message(number, "question", template.turn(turn.answered.prompt, not messages, False)))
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
        if self._store and self.tree.turns:
            self._store.save(self.tree)

    def _show(self, last: str | None, dropped: int, job: Job) -> None:
        path = self.tree.path(last)
        self._numbered = [turn.id for turn in path]
        job.emit(self.tree.branch(last, self._note(last, dropped), self._held(path)))

    def _note(self, last: str | None, dropped: int) -> str:
        """What is different for the turn after this one."""
        if last is None or (now := self.tree.place) is None:
            return ""
        before = self.tree.turn(last)
        if (pair := (before.place.fingerprint, now.fingerprint)) not in self._notes:
            self._notes[pair] = change_note(before.place, now)
        return " ".join(filter(None, (self._notes[pair], dropped_note(dropped) if dropped != before.dropped else "")))
