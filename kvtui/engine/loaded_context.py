"""A model with one context open: what every conversation, build and measurement starts from."""

from kvtui.backends.sketch import FIRST_KEYS
from kvtui.corpus.tokens import TokenisedText
from kvtui.engine.layer_caches import Observer
from kvtui.engine.runner import ModelRunner, StepOptions
from kvtui.engine.sequence import Sequence, Snapshot
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.residency import KVResidency
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.pool import RetrieverPool
from kvtui.units import counted


class LoadedContext:
    def __init__(self, model: Model, context: Context, text: TokenisedText) -> None:
        self.model, self.context, self.text, self.template = model, context, text, model.config.template
        self.residency = KVResidency(context, model.device)
        self.pool = RetrieverPool(self.residency, model.identity)
        self._window = model.window if context.saved else 2**31  # a synthetic cache only has to be timed
        self.runner = ModelRunner(model, max(FIRST_KEYS, text.files[0].start if text.files else 0), self._window)
        self._state = context.state()

    def new_sequence(self) -> Sequence:
        return Sequence(self.model, self.context.length, self._state, self.context.fingerprint)

    def room(self, live_tokens: int) -> int:
        """How many more tokens the model's window holds."""
        return self._window - self.context.length - live_tokens

    def require_room(self, live_tokens: int, prompt_tokens: int) -> None:
        if prompt_tokens >= (room := self.room(live_tokens)):
            way_out = (
                "Drop the oldest turns, start a new conversation" if live_tokens else "Prefill less with --context"
            )
            raise KvtuiError(
                f"This prompt takes {prompt_tokens:,} tokens, and the model's window of {self.model.window:,} has "
                f"{max(room, 0):,} left. {way_out}, or shorten it.",
                action="trim" if live_tokens else "",
            )

    def warn_if_short_of_room(self, live_tokens: int, prompt_tokens: int, max_new_tokens: int, job: Job) -> None:
        """Before an answer that the window may cut."""
        if (room := self.room(live_tokens + prompt_tokens)) < max_new_tokens:
            way_out = "drop the oldest turns" if live_tokens else "shorten the prompt"
            job.notice(
                f"The model's window of {self.model.window:,} leaves {counted(room, 'token')} for this answer, "
                f"of the {max_new_tokens:,} allowed. For more, {way_out} or lower --context.",
                warning=True,
                action="trim" if live_tokens else "",
            )

    def answer_alone(
        self,
        sequence: Sequence,
        prompt: list[int],
        retriever: Retriever,
        limit: int,
        job: Job,
        observe: Observer | None = None,
    ) -> list[int]:
        """Empty the sequence, and answer this prompt in it. The token that ends the answer is included."""
        self.require_room(0, len(prompt))
        sequence.rewind(Snapshot())
        sequence.tokens += prompt
        options = StepOptions(retriever, limit, observe=observe)
        tokens = [each.token for each in self.runner.generate(sequence, lambda: options, self.template.end_tokens, job)]
        job.check()
        return tokens
