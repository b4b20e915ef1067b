"""The decode loop. It is a coroutine that asks for rounds, so that the scheduler can put many in one batch.

A round is one pass over each sequence's last token and its drafts, and gives each at least one token.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from kvtui.engine.batch import Batch, BatchEntry, StepOutput
from kvtui.engine.drafts.drafter import Drafter
from kvtui.engine.runner import ModelRunner
from kvtui.engine.thinking import ThinkingBudget
from kvtui.engine.verify import NO_RULES, Rules, Sampled, Verifier
from kvtui.messages import Finish
from kvtui.retrieval.contract import Retriever


class Pause(Enum):
    """Why a request yields to the scheduler."""

    WORKED = auto()  # it has done a piece of work of its own, such as one chunk of a prefill
    WAITING = auto()  # for another request
    DECODING = auto()  # it will next ask for a round


class Round(NamedTuple):
    """One sequence's part of a round."""

    entry: BatchEntry  # without drafts
    rules: Rules = NO_RULES
    most: int = 1  # the tokens that it may still add
    drafter: Drafter | None = None


class Outcome(NamedTuple):
    run: list[Sampled]
    hidden: Tensor | None  # of the tokens that were computed and kept


T = TypeVar("T")
Steps = Generator[Pause | Round, Any, T]  # a `Round` is answered with its `Outcome`


def run_round(runner: ModelRunner, rounds: list[Round]) -> list[Outcome | Exception]:
    """Run and verify one batch. A failed pass raises, but an error in sampling is returned for its sequence alone."""
    sharing = defaultdict[Retriever, list[Round]](list)
    for each in rounds:
        sharing[each.entry.retriever].append(each)
    is_decode = all(each.entry.sequence.pending == 1 for each in rounds)
    with runner.model.backend.lock:
        counts = {id(each): count for group in sharing.values() for each, count in _plan(runner, group)}
        entries = [_with_drafts(runner, each, counts.get(id(each), 0)) for each in rounds]
        started, outputs = time.perf_counter(), runner.run(Batch(entries))
        for each, entry in zip(rounds, entries, strict=True):
            if each.drafter and entry.drafts is not None:
                entry.sequence.tokens[1 - entry.keep :] = each.drafter.drafts(entry.keep - 1)
                started = time.perf_counter()  # the pass could only begin now
        verifiers = [Verifier(*each) for each in zip(entries, outputs, (each.rules for each in rounds), strict=True)]
        Verifier.draw_ahead(verifiers)
        outcomes: list[Outcome | Exception] = []
        for each, entry, output, verifier in zip(rounds, entries, outputs, verifiers, strict=True):
            try:
                verifier.token(0)
                if each is rounds[0] and is_decode and len(sharing) == 1:  # only now has a GPU surely finished
                    costs = runner.speculation.costs(entry.retriever, len(rounds))
                    costs.add(sum(counts.values()), time.perf_counter() - started)
                outcomes.append(_settle(each, entry.keep, output, verifier))
            except Exception as error:
                outcomes.append(error)
        return outcomes


def _plan(runner: ModelRunner, group: list[Round]) -> list[tuple[Round, int]]:
    """Divide the spare tokens of a pass among the drafts of these sequences, which share a retriever."""
    retriever, drafting = group[0].entry.retriever, [each for each in group if each.drafter and each.drafter.most]
    if not drafting:
        return []
    room, drafters = max(0, runner.pass_tokens(retriever) - len(group)), [each.drafter for each in drafting]
    if retriever.paging():  # a slot that grew early for a draft would move the arena's split, and so the rounding
        room = min(room, *(max(0, each.entry.sequence.capacity - len(each.entry.sequence.tokens)) for each in drafting))
    counts = runner.speculation.plan(list(filter(None, drafters)), retriever, len(group), room)
    return list(zip(drafting, counts, strict=True))


def _with_drafts(runner: ModelRunner, asked: Round, count: int) -> BatchEntry:
    entry, drafter = asked.entry, asked.drafter
    if not (drafter and count):
        return entry
    late = drafter.on_device(count) if count < runner.pass_tokens(entry.retriever) else None
    entry.sequence.tokens += drafter.drafts(count) if late is None else [0] * count
    return entry._replace(keep=1 + count, drafts=late)


def _settle(asked: Round, keep: int, output: StepOutput, verifier: Verifier) -> Outcome:
    set_acceptance = asked.drafter and asked.drafter.set_acceptance
    run = verifier.settle(asked.most, set_acceptance.draw() if set_acceptance else None)
    return Outcome(run, None if output.hidden is None else output.hidden[: len(output.hidden) - keep + len(run)])


def sample_next(entry: BatchEntry, output: StepOutput) -> Sampled:
    """Draw the token that follows a step without drafts, and add it to the sequence."""
    with entry.sequence.model.backend.lock:
        Verifier.draw_ahead([verifier := Verifier(entry, output)])
        return verifier.settle()[0]


def step_alone(runner: ModelRunner, entry: BatchEntry) -> Sampled:
    """Compute the pending tokens, and add the next one. After a failure, rewind the sequence."""
    return sample_next(entry, runner.run(Batch([entry]))[0])


def decode(
    next_step: Callable[[], tuple[BatchEntry, int]],
    rules: Rules,
    window: int,
    on_token: Callable[[Sampled], bool | None],
    should_stop: Callable[[], bool],
    drafter: Drafter | None = None,
    thinking: ThinkingBudget | None = None,
    max_tokens: int | None = None,
) -> Steps[Finish]:
    """Generate an answer. `next_step` is called before every round, so the retriever and the limit can change.

    `should_stop` is called between rounds. `on_token` returns True to end the answer mid-round, as at a stop string.
    With `thinking`, the limit leaves out the reasoning. `max_tokens` counts every token.
    """
    entry, limit = next_step()
    sequence, is_first = entry.sequence, True
    sequence.answer_start, sequence.last_picks = len(sequence.tokens), None

    def room() -> tuple[int, int]:
        """The tokens left under the answer's limits, and the most that the next round may add."""
        whole = limit + (thinking.spent if thinking else 0)
        by_limit = sequence.answer_start + min(whole, max_tokens or whole) - len(sequence.tokens)
        by_budget = (thinking and thinking.run_limit()) or by_limit
        return by_limit, min(by_limit, by_budget, window - sequence.start - len(sequence.tokens))

    while True:
        masked = rules._replace(allowed=thinking.allowed(rules.allowed)) if thinking else rules
        run, hidden = yield Round(entry, masked, room()[1], None if is_first else drafter)
        del entry  # a change of retriever may need its memory
        if thinking:
            for sampled in run:
                thinking.add(sampled.token)
        by_limit, most = room()
        if run[-1].token in rules.end_tokens:
            run[-1] = run[-1]._replace(finish="end")
        elif most <= 0:
            run[-1] = run[-1]._replace(finish="length" if by_limit <= 0 else "window")
        if drafter:  # before the tokens are reported, so that a GPU drafts meanwhile
            wanted = 0 if run[-1].finish else most - 1
            drafter.advance([each.token for each in run], hidden, wanted)
        finish: Finish | None = run[-1].finish
        for sampled in run:
            if on_token(sampled):
                sequence.trim(sampled.computed + 1)
                finish = sampled.finish or "stopped"
                break
        if not (finish or should_stop()):
            yield Pause.DECODING
        if finish or should_stop():
            sequence.last_picks = None
            return finish or "stopped"
        (entry, limit), is_first = next_step(), False


def run_together(runner: ModelRunner, coroutines: list[Steps[T]]) -> list[T]:
    """Run coroutines to their ends outside the scheduler, as measurements and builds do. They share each round."""
    results = dict[int, T]()
    replies: dict[int, Outcome | Exception | None] = dict.fromkeys(range(len(coroutines)))
    try:
        while replies:
            rounds = {}
            for index, reply in replies.items():
                steps = coroutines[index]
                try:
                    asked = steps.throw(reply) if isinstance(reply, Exception) else steps.send(reply)
                    while not isinstance(asked, Round):
                        asked = next(steps)
                    rounds[index] = asked
                except StopIteration as end:
                    results[index] = end.value
            replies = dict(zip(rounds, run_round(runner, list(rounds.values())), strict=True)) if rounds else {}
        return [results[index] for index in range(len(coroutines))]
    finally:
        for steps in coroutines:
            steps.close()


def run_alone(runner: ModelRunner, steps: Steps[T]) -> T:
    return run_together(runner, [steps])[0]
