"""Render a client's messages and tools into prompt tokens with the model's chat template.

The tokens are those of `apply_chat_template`, except that nothing a client wrote can become markup.
"""

import functools
import hashlib
import inspect
import json
import re
import secrets
import threading
from array import array
from collections import OrderedDict
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from kvtui.chat.reasoning import CLOSES, OPENS
from kvtui.chat.template import GUARD, ChatTemplate
from kvtui.errors import KvtuiError

Message = dict[str, Any]

_CONTEXT_MARK = f"x{secrets.token_hex(6)}x"  # a placeholder for the context, which no template alters
_CACHED_CHARACTERS = 2**25
_LONG_TOKEN = 8  # characters a token; a text longer than this times the window is first tokenised in part
_ENDING = 4096  # characters of the prompt's end that are kept
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_COUNTED_WINDOWS = 8  # a text that is only counted or tokenised may be this much longer than a prompt
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probeid00", "type": "function", "function": {"name": "probe_call", "arguments": {}}}],
}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}


class Prompt(NamedTuple):
    tokens: list[int]
    ending: str  # its last characters, which say whether the answer starts inside a reasoning block
    thinking: bool


class PromptTooLong(KvtuiError):
    def __init__(self, tokens: int, window: int, is_whole: bool) -> None:
        super().__init__(
            f"The request ({'' if is_whole else 'over '}{tokens} tokens) exceeds the available context size "
            f"({window} tokens, with the answer). Shorten the messages."
        )
        self.tokens, self.window = tokens, window


class ChatRenderer:
    """Renders prompts, from any thread. `base` is the tokens of a cached text, with which every prompt then begins."""

    def __init__(
        self, template: ChatTemplate, window: int, base: list[int], system: str | None = None, thinking: bool = False
    ) -> None:
        self._template, self._window, self._base = template, window, base
        self._system = [{"role": "system", "content": system}] if system else []
        self._defaults = {"enable_thinking": thinking, "thinking": thinking}
        self._encoder = _Encoder(template)
        tokenizer = template.tokenizer
        self._source = str(tokenizer.chat_template)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
        self._reserved = self._reserved - {"documents"} | {"messages"}
        self._shows_system = self._renders_roles("system", "user")
        self._shows_any_order = self._renders_roles("system", "system", "user", "user", "assistant", "system", "user")
        self._shows_results = self._renders_roles("user", "call", "tool")
        self._shows_user_after_result = self._renders_roles("user", "call", "tool", "user")
        self._efforts = [
            each
            for each in _EFFORTS
            if self._probe([_message("user", "a")], reasoning_effort=each, enable_thinking=True)
        ]
        self._shows_calls = "probe_call" in self._probe([_message("user", "a"), PROBE_CALL])
        self.shows_tools = "probe_tool" in self._probe([_message("user", "a")], tools=[_PROBE_TOOL])

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        continues: bool = False,
        is_counting: bool = False,
    ) -> Prompt:
        """Render a chat. Each message's content must be a string, and each call's arguments an object.

        If it `continues`, the last message is the beginning of the answer.
        """
        window, begun = self._window * (_COUNTED_WINDOWS if is_counting else 1), None
        if continues:
            *messages, begun = messages
            if begun["role"] != "assistant" or "tool_calls" in begun or not messages:
                raise KvtuiError("Only an assistant's text, with no calls and after another message, can be continued.")
        if reserved := sorted(self._reserved & variables.keys()):
            raise KvtuiError(f"chat_template_kwargs cannot set {', '.join(reserved)}. Leave it out.")
        if not self._shows_results and any(message["role"] == "tool" for message in messages):
            raise KvtuiError("This model's chat template has no place for the role tool. Serve another model.")
        for name, twin in (("enable_thinking", "thinking"), ("thinking", "enable_thinking")):
            variables = ({twin: variables[name]} if name in variables else {}) | variables
        variables = self._defaults | variables | ({"tools": tools} if tools else {})
        if variables.get("reasoning_effort") in _EFFORTS and self._efforts:
            variables["reasoning_effort"] = self._nearest_effort(variables["reasoning_effort"])
        messages = [self._adapted(message) for message in messages]
        self._encoder.refuse_huge("".join(message["content"] for message in messages), window)
        if self._base:
            start, text = self._after_base(messages, variables)
        else:
            start, text = [], self._apply(self._system * (messages[0]["role"] != "system") + messages, variables)
        if begun and begun["content"]:
            text += self._answer_so_far(text, begun)
        thinking = bool(variables["thinking"]) and not (begun and begun["content"])
        return Prompt(self._encoder.encode(text, start, window), text[-_ENDING:], thinking)

    def tokenize(self, text: str, with_bos: bool) -> list[int]:
        """A raw text's tokens. Unlike in a message, the name of a special token becomes that token."""
        self._encoder.refuse_huge(text, self._window * _COUNTED_WINDOWS)
        return self._encoder.raw(text, with_bos)

    def _answer_so_far(self, prompt: str, begun: Message) -> str:
        """What follows the generation prompt. Reasoning that the template has opened is closed first."""
        text, reasoning = self._template.guarded([begun["content"], begun.get("reasoning_content", "")])
        if prompt.rstrip().endswith(OPENS):
            return f"{reasoning}\n{CLOSES}\n\n{text}"
        return f"<|channel|>final<|message|>{text}" if "<|channel|>final" in self._source else str(text)

    def _nearest_effort(self, effort: str) -> str:
        """Each API and each template knows only some of the levels. Of two that are as near, it takes the higher."""
        return min(reversed(self._efforts), key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))

    def _after_base(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[int], str]:
        """Render a chat after the cached text.

        The client's system prompt follows it, so all clients share its cache.
        """
        systems = list(takewhile(lambda message: message["role"] == "system", messages))
        rest = messages[len(systems) :]
        first = rest[:1] if rest and rest[0]["role"] == "user" else []
        content = "\n\n".join([_CONTEXT_MARK, *(message["content"] for message in systems + first)])
        text = self._apply([*self._system, _message("user", content), *rest[len(first) :]], variables)
        head, _, tail = text.partition(_CONTEXT_MARK)
        if head == self._around_context[0]:
            return self._base, tail
        # Tools or variables changed the template's text before the context, so the context becomes a message of its
        # own.
        text = self._apply(messages, variables)
        if (bos := self._template.tokenizer.bos_token) and bos not in self._source:  # in ChatML it can open each turn
            text = text.removeprefix(bos)
        return self._base, self._around_context[1] + text

    @functools.cached_property
    def _around_context(self) -> tuple[str, str]:
        """The template's text before the context, and the text that ends the context's message."""
        asked, closed = (
            self._apply(
                [*self._system, _message("user", _CONTEXT_MARK)], self._defaults | {"add_generation_prompt": prompt}
            )
            for prompt in (True, False)
        )
        head, _, tail = asked.partition(_CONTEXT_MARK)
        ending = closed.partition(_CONTEXT_MARK)[2]
        if not tail.startswith(ending):  # Phi-4 adds EOS when there is no generation prompt
            ending = ending.removesuffix(self._template.tokenizer.eos_token)
        return head, ending

    def _adapted(self, message: Message) -> Message:
        """Convert a message to the fields that this template reads."""
        message = dict(message)
        # Some clients send reasoning back inside the content, where the template cannot find the escaped tag.
        is_inline = message["role"] == "assistant" and "reasoning_content" not in message
        if is_inline and "split('</think>')" in self._source and "</think>" in message["content"]:
            found = _INLINE_REASONING.fullmatch(message["content"])
            assert found
            message["reasoning_content"], message["content"] = found[1].strip("\n"), found[2]
        # gpt-oss calls the field `thinking`, and refuses a call that has both reasoning and content.
        is_spoken_call = "tool_calls" in message and bool(message["content"])
        if "reasoning_content" in message and "message.thinking" in self._source and not is_spoken_call:
            message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message and not self._shows_calls:
            calls = [call["function"] for call in message.pop("tool_calls")]
            message["content"] += json.dumps(calls, ensure_ascii=False)
        if "length != 9" in self._source:  # Mistral's template requires call ids of nine characters
            if "tool_calls" in message:
                message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
            if "tool_call_id" in message:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
        return message

    def _alternate_roles(self, messages: list[Message]) -> list[Message]:
        """Make roles alternate, for templates that need it: late system messages become user's, and repeats merge.

        One that follows a tool's result joins it. As a user's, it would make templates drop the turn's reasoning.
        """
        joined: list[Message] = []
        for message in messages:
            is_late = bool(joined) and joined[-1]["role"] != "system"
            if message["role"] == "system" and is_late and joined[-1]["role"] == "tool":
                joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
                continue
            if message["role"] == "system" and (is_late or not self._shows_system):
                message = message | {"role": "user"}
            if joined and joined[-1]["role"] == message["role"] != "tool" and "tool_calls" not in joined[-1]:
                message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
            joined.append(message)
        return joined

    def _apply(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if not self._shows_any_order:
            messages = self._alternate_roles(messages)
        if not self._shows_user_after_result:
            messages = _with_answers_after_results(messages)
        try:
            return self._template.apply(self._template.guarded(messages), **self._template.guarded(variables))
        except Exception as error:  # a template is a program, and a client's values can fail it in any way
            reason = str(error).replace(GUARD, "").rstrip(".")
            raise KvtuiError(f"The model's chat template refused the request: {reason}.") from error

    def _renders_roles(self, *roles: str) -> bool:
        messages = [
            _message(role, f"probe{number}") | {"tool_call_id": "probeid00"} for number, role in enumerate(roles)
        ]
        messages = [PROBE_CALL if message["role"] == "call" else message for message in messages]
        text = self._probe(messages)
        places = [text.find(message["content"]) for message in messages if message["content"]]
        # Mistral Nemo's puts the first system message last. One that moves a later message would change the prefix.
        return min(places) >= 0 and places[1:] == sorted(places[1:])

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.apply(messages, **self._defaults | variables)
        except Exception:
            return ""


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _with_answers_after_results(messages: list[Message]) -> list[Message]:
    """Mistral's templates want an answer, which may not be empty, between a tool's result and a user's message."""
    filled = messages[:1]
    for earlier, message in pairwise(messages):
        filled += [_message("assistant", " ")] * ((earlier["role"], message["role"]) == ("tool", "user")) + [message]
    return filled


def _short_id(given: str) -> str:
    return given if len(given) == 9 else hashlib.sha256(given.encode()).hexdigest()[:9]


class _Encoder:
    """Tokenises a prompt in pieces between markup tokens, as the tokenizer itself does, and caches each piece."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # This is a copy, because transformers switches its own tokenizer's handling of special tokens from any thread.
        self._tokenizer = Tokenizer.from_str(template.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._markup = {added[token].content: (token, added[token]) for token in template.markup_tokens & added.keys()}
        self._markup_tokens = {token for token, _ in self._markup.values()}
        names = sorted(self._markup, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})").split
        self._pieces: OrderedDict[str, array[int]] = OrderedDict()
        self._cached_characters, self._lock = 0, threading.Lock()

    def encode(self, text: str, start: list[int], window: int) -> list[int]:
        """Return `start` followed by the text's tokens. They must leave room in the window for one more."""
        tokens, parts = list(start), ["", *self._split(text), ""]
        pieces = list(zip(pairwise(parts[::2]), parts[1::2], strict=True))
        for number, ((markup, following), body) in enumerate(pieces):
            body = body.rstrip() if following and self._markup[following][1].lstrip else body
            body = body.replace(GUARD, "")
            self.refuse_huge(body, window)
            tokens += self._encode_piece(markup, body, continues=bool(start) and not markup)
            if len(tokens) > 2 * window:
                raise PromptTooLong(len(tokens), window, is_whole=number == len(pieces) - 1)
        if len(tokens) >= window:
            raise PromptTooLong(len(tokens), window, is_whole=True)
        return tokens

    def refuse_huge(self, text: str, window: int) -> None:
        """Refuse a text whose beginning overflows the window, because tokenising all of it could take a minute."""
        part = _LONG_TOKEN * window
        while part < len(text):
            if (count := len(self._ids(text[:part]))) > window:
                raise PromptTooLong(count, window, is_whole=False)
            part *= 2

    def raw(self, text: str, with_bos: bool) -> list[int]:
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=with_bos)[0].ids)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)  # releases the GIL

    def _encode_piece(self, markup: str, body: str, continues: bool) -> "array[int]":
        """Tokenise one piece. If it `continues` a text, it must not get the leading space that some tokenizers add."""
        key = f"{continues}{markup}{GUARD}{body}"
        with self._lock:
            if key in self._pieces:
                self._pieces.move_to_end(key)
                return self._pieces[key]
        ids, lead = self._ids(markup + body), [self._markup[markup][0]] if markup else []
        is_text = not continues and ids[: len(lead)] == lead and self._markup_tokens.isdisjoint(ids[len(lead) :])
        with self._lock:
            piece = array("i", ids if is_text else lead + self._template.encode(body)[0])
            self._cached_characters += len(key) * (key not in self._pieces)
            self._pieces[key] = piece
            while self._cached_characters > _CACHED_CHARACTERS:
                self._cached_characters -= len(self._pieces.popitem(last=False)[0])
        return piece
