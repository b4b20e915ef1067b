"""The decode loop. It is a coroutine that asks for steps, so that the scheduler can put many in one batch."""

from collections.abc import Callable, Collection, Generator
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor

from kvtui.engine.batch import Batch, BatchEntry, StepOutput
from kvtui.engine.runner import ModelRunner
from kvtui.engine.sampler import sample
from kvtui.engine.watching import StepSummary, summarise
from kvtui.messages import Finish


class Pause(Enum):
    """Why a coroutine lets other requests run."""

    WORKED = auto()  # it has done a piece of work of its own, such as one chunk of a prefill
    WAITING = auto()  # for another request
    DECODING = auto()  # it will next ask for one token's step


T = TypeVar("T")
Steps = Generator[Pause | BatchEntry, Any, T]  # a `BatchEntry` is answered with its `StepOutput`
Steer = Callable[[Tensor], Tensor]  # sees the logits, and gives those to sample from


class Sampled(NamedTuple):
    token: int
    summary: StepSummary | None  # if someone watches; on the host, and good until the next step
    finish: Literal["end", "length", "window"] | None = None


def sample_next(entry: BatchEntry, output: StepOutput, steer: Steer | None = None) -> Sampled:
    """Draw the next token, and add it to the sequence."""
    sequence = entry.sequence
    with sequence.model.backend.lock:
        logits = steer(output.logits) if steer else output.logits
        token = sample(logits, sequence.sampling, sequence.tokens[sequence.answer_start :], sequence.draw())
        summary = summarise(sequence, output.logits, token, output.watched[-1]) if entry.watch else None
        sequence.tokens.append(int(token))
    sequence.last_picks = None if output.picks is None else output.picks[-1]
    return Sampled(sequence.tokens[-1], summary)


def step_alone(runner: ModelRunner, entry: BatchEntry) -> Sampled:
    """Compute the pending tokens, and add the next one. After a failure, rewind the sequence."""
    return sample_next(entry, runner.run(Batch([entry]))[0])


def decode(
    next_step: Callable[[], tuple[BatchEntry, int]],
    end_tokens: Collection[int],
    window: int,
    on_token: Callable[[Sampled], object],
    should_stop: Callable[[], bool],
    steer: Steer | None = None,
) -> Steps[Finish]:
    """`next_step` is asked before every token, so that the retriever and the answer's limit can change between two."""
    entry, limit = next_step()
    sequence = entry.sequence
    sequence.answer_start, sequence.last_picks = len(sequence.tokens), None
    while True:
        sampled = sample_next(entry, (yield entry), steer)
        del entry  # a change of retriever may need its memory
        if sampled.token in end_tokens:
            sampled = sampled._replace(finish="end")
        elif len(sequence.tokens) - sequence.answer_start >= limit:
            sampled = sampled._replace(finish="length")
        elif sequence.start + len(sequence.tokens) >= window:
            sampled = sampled._replace(finish="window")
        on_token(sampled)
        if not (sampled.finish or should_stop()):
            yield Pause.DECODING
        if sampled.finish or should_stop():
            sequence.last_picks = None
            return sampled.finish or "stopped"
        entry, limit = next_step()


def run_alone(runner: ModelRunner, steps: Steps[T]) -> T:
    """Run a coroutine to its end outside the scheduler, as measurements and builds do."""
    try:
        asked = next(steps)
        while True:
            asked = steps.send(runner.run(Batch([asked]))[0] if isinstance(asked, BatchEntry) else None)
    except StopIteration as end:
        return end.value
    finally:
        steps.close()
