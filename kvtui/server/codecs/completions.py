"""OpenAI's completions of a raw prompt."""

import codecs
from typing import Annotated, Any

from msgspec import Meta

from kvtui.server.codecs.chat import OpenAiRequest, usage_of
from kvtui.server.codecs.fields import converted, refuse_unsupported, unsupported
from kvtui.server.protocol import Codec, Content, Delta, Ending, Json, Logprob, Query, new_id

_DEFAULT_TOKENS = 16  # as at OpenAI. A raw prompt has no turn whose end would stop the answer


class CompletionRequest(OpenAiRequest):
    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=-1)] | None = _DEFAULT_TOKENS
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool | None = None
    suffix: str | None = None


class CompletionsCodec(Codec):
    def __init__(self, fields: Json, model: str) -> None:
        super().__init__(fields, model)
        self._head = {"id": new_id("cmpl-"), "object": "text_completion", "created": self.created, "model": model}
        self._text, self._offset = "", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scored: list[tuple[Logprob, int]] = []  # each with its offset in the text

    def parse(self, fields: Json) -> Query:
        refuse_unsupported(fields, implemented={"echo"})
        request: CompletionRequest = converted(fields, CompletionRequest)
        if request.suffix:
            raise unsupported("suffix", "suffix", "Write the model's own fill-in-the-middle tokens in the prompt.")
        if isinstance(prompt := request.prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise unsupported("prompt", f"A batch of {len(prompt)} prompts", "Send each in its own request.")
            prompt = prompt[0]
        self._with_usage = request.with_usage
        return Query(
            request,
            raw=converted(prompt, str | list[int], "prompt"),
            max_tokens=None if request.max_tokens == -1 else request.max_tokens,
            stops=request.stops,
            logprobs=request.logprobs,
            echo=bool(request.echo),
        )

    def add(self, deltas: list[Delta]) -> list[Json]:
        text, first = "".join(delta.text for delta in deltas if isinstance(delta, Content)), len(self._scored)
        for delta in deltas:
            if isinstance(delta, Logprob):
                self._scored.append((delta, self._offset))
                self._offset += len(self._decoder.decode(delta.token))
        self._text += text
        return [self._reply(text, self._scored[first:])] if text or self._scored[first:] else []

    def keep_alive(self) -> list[Json]:
        return [self._reply("", [])]

    def end(self, ending: Ending) -> list[Json]:
        last = self._reply("", [], ending.finish_reason) | {"kvtui": ending.report}
        return [last, self._head | {"choices": [], "usage": usage_of(ending)}] if self._with_usage else [last]

    def whole(self, ending: Ending) -> Json:
        reply = self._reply(self._text, self._scored, ending.finish_reason)
        return reply | {"usage": usage_of(ending), "kvtui": ending.report}

    def _reply(self, text: str, scored: list[tuple[Logprob, int]], finish_reason: str | None = None) -> Json:
        logprobs = {
            "tokens": [_spelled(each.token) for each, _ in scored],
            "token_logprobs": [each.logprob for each, _ in scored],
            "top_logprobs": [_likeliest(each) for each, _ in scored],
            "text_offset": [offset for _, offset in scored],
        }
        scores = None if self.query.logprobs is None else logprobs
        return self._head | {
            "choices": [{"index": 0, "text": text, "logprobs": scores, "finish_reason": finish_reason}]
        }


def _spelled(token: bytes) -> str:
    """A token as a key of `top_logprobs`. Partial UTF-8 is spelled as bytes, so that distinct tokens stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _likeliest(scored: Logprob) -> dict[str, float] | None:
    if scored.logprob is None:
        return None
    return {_spelled(token): logprob for token, logprob in [*scored.alternatives, (scored.token, scored.logprob)]}
