"""The log-probabilities of a prompt's own tokens. The prefix cache holds no logits, so the whole prompt is computed."""

from collections.abc import Callable

import torch

from kvtui.backends.partial import empty_partial
from kvtui.engine.decode import Pause, Steps
from kvtui.engine.request import Generated, Request
from kvtui.engine.runner import ModelRunner

_CHUNK = 64  # bounds the logits held


def score_prompt(request: Request, runner: ModelRunner, deliver: Callable[[list[Generated]], None]) -> Steps[None]:
    """All the tokens are live, so attention is exact whatever the retriever."""
    sequence, prompt = runner.new_sequence(), request.prompt
    sequence.tokens += prompt[:-1]
    deliver([Generated(prompt[0], None, [], False)])
    while count := min(sequence.pending, _CHUNK):
        tokens = prompt[sequence.computed + 1 : sequence.computed + 1 + count]
        logits = runner.forward(sequence, count, lambda layer, query, live=None: empty_partial(query), keep=count)
        logprobs = logits.float().log_softmax(-1)  # [count, vocabulary]
        own = logprobs.gather(-1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
        values, indices = (each.tolist() for each in logprobs.topk(request.logprobs or 0))
        likeliest = [list(zip(*each, strict=True)) for each in zip(indices, values, strict=True)]
        deliver([Generated(*each, is_end=False) for each in zip(tokens, own, likeliest, strict=True)])
        yield Pause.WORKED
