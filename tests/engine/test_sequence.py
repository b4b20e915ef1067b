"""Whatever is done to a sequence, it goes on as stock transformers would from its tokens, with every kind of state."""

import pytest
from msgspec.structs import replace

from kvtui.engine.batch import BatchEntry
from kvtui.engine.decode import step_alone
from kvtui.messages import Sampling
from tests.tiny import Driven, stock_greedy

ARCHITECTURES = ["llama", "granite-h", "qwen3.5", "gemma3", "gpt-oss"]  # one for each kind of state
WARM = Sampling(temperature=1.5, top_k=50, repeat_penalty=1.2, seed=7)


class Stepper:
    def __init__(self, settings):
        self.driven = Driven(settings)
        self.cache = self.driven.session.cache
        self._retriever = self.cache.pool.get(settings, self.driven.job)

    def new(self, prompt, sampling=None):
        sequence = self.cache.new_sequence()
        sequence.tokens += self.cache.template.encode(prompt)[0]
        sequence.sampling = sampling or Sampling()
        return sequence

    def steps(self, sequence, count):
        entry = BatchEntry(sequence, self._retriever, self.driven.job)
        return [step_alone(self.cache.runner, entry).token for _ in range(count)]

    def assert_goes_on_as_stock(self, sequence):
        ids = self.cache.text.ids.tolist() + sequence.tokens
        assert self.steps(sequence, 4) == stock_greedy(self.driven.session.settings.model, ids, 4)


@pytest.fixture(params=ARCHITECTURES)
def stepper(request, device, settings_for):
    return Stepper(settings_for(request.param, length=80, device=str(device)))


def test_sequences_that_take_turns_each_give_what_they_give_alone(stepper):
    starts = ("Apples?", None), ("Bananas, then, and a longer question?", WARM)
    alone = [stepper.steps(stepper.new(*start), 8) for start in starts]
    both = [stepper.new(*start) for start in starts]
    in_turns = [[stepper.steps(sequence, 1)[0] for sequence in both] for _ in range(8)]
    assert list(map(list, zip(*in_turns, strict=True))) == alone
    stepper.assert_goes_on_as_stock(both[0])


def test_a_fork_and_a_cut_go_on_from_their_own_tokens(stepper):
    sequence = stepper.new("A question that is longer than a sliding window?")
    stepper.steps(sequence, 3)
    fork = sequence.fork()
    fork.tokens += [40, 41]
    stepper.assert_goes_on_as_stock(fork)
    stepper.assert_goes_on_as_stock(sequence)
    sequence.trim(9)
    sequence.tokens.append(50)
    stepper.assert_goes_on_as_stock(sequence)


def test_a_fork_carries_the_sampling_and_the_random_state(device, settings_for):
    stepper = Stepper(settings_for("qwen3.5", length=80, device=str(device)))
    sequence = stepper.new("Why?", WARM)
    first = stepper.steps(sequence, 6)
    fork = sequence.fork()
    assert stepper.steps(sequence, 6) == stepper.steps(fork, 6) != first


def test_a_change_of_sampling_captures_no_graph(device, settings_for, monkeypatch):
    driven = Driven(settings := settings_for(length=80, device=str(device)))
    greedy = driven.answer("Why?")
    monkeypatch.setattr(driven.session.cache.runner, "_build", lambda *_: pytest.fail("captured again"))
    driven.session.configure(replace(settings, temperature=2.0, min_p=0.01, seed=0), driven.job)
    assert driven.answer("Why?") != greedy
