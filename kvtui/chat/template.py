"""The chat template, cut into the pieces that go around the context and between turns.

The context opens the first user message, and the first question ends it. Only the template's own text is read for
special tokens: whatever comes from a user or a file stays text.
"""

import copy
import datetime
import re
import secrets
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from kvtui.chat.reasoning import CLOSES, OPENS, closing_for, has_channels, reader_for
from kvtui.errors import KvtuiError
from kvtui.messages import require_prompt_length

_SYSTEM, _FIRST, _ANSWER, _NEXT = (f"\ue000{name}\ue000" for name in ("system", "first", "answer", "next"))
_MARKUP = re.compile(r"<[|｜].*[|｜]>|</?think>")
AFTER_CONTEXT = "\n\n"
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(message.role, '') }}{{ message.content }}\n\n{% endfor %}"
    "Assistant:"
)
# Llama 3.2 and others write today's date before the context, which would make every cache stale at midnight.
_FIXED_DATE = datetime.date(2025, 1, 1)
# Letters and digits pass through `tojson`, `trim` and `string` unchanged, and no user can guess these.
GUARD = f"x{secrets.token_hex(6)}x"
# How a tokenizer's parts say that a text begins with a space, SentencePiece's `▁`, and how they say that it does not.
_WITHOUT_MARK = {
    r'"prepend_scheme":"\w+"': '"prepend_scheme":"never"',
    r'"prepend":"[^"]+"': '"prepend":""',
    r'"add_prefix_space":true': '"add_prefix_space":false',
}


def _with_fixed_date(template: str) -> str:
    """As a macro, because transformers lets no function into a template."""
    if "strftime_now" not in template:
        return template
    values = {f"%{code}": _FIXED_DATE.strftime(f"%{code}") for code in "aAbBcdDFHIjmMpSTuwxXyYzZ"}
    values |= {f"%-{code}": str(int(values[f"%{code}"])) for code in "dHIjmM"} | {"%e": f"{_FIXED_DATE.day:2}"}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _without_mark(tokenizer: Any) -> Any:
    """One for text that goes on from other text. It is the same object unless that puts a space before a text."""
    unmarked = tokenizer
    for name in ("normalizer", "pre_tokenizer"):
        if (part := getattr(tokenizer.backend_tokenizer, name)) is None:
            continue
        state = own = part.__getstate__().decode()
        for marks, does_not in _WITHOUT_MARK.items():
            state = re.sub(marks, does_not, state)
        if state != own:
            unmarked, part = copy.deepcopy(unmarked), copy.deepcopy(part)
            part.__setstate__(state.encode())
            setattr(unmarked.backend_tokenizer, name, part)
    return unmarked


class ChatTemplate:
    def __init__(self, tokenizer: Any, end_tokens: set[int]) -> None:
        self.tokenizer, self._unmarked = tokenizer, _without_mark(tokenizer)
        self.has_template = bool(tokenizer.chat_template)
        self._source = source = _with_fixed_date(self._own_source() if self.has_template else _PLAIN_TEMPLATE)
        added = tokenizer.added_tokens_decoder
        self._special = {token: each.content for token, each in added.items() if each.special}
        self._reader = reader_for(set(self._special.values()), source)
        self.end_tokens = end_tokens | {tokenizer.eos_token_id} - {None}
        self.end_tokens |= {token for token in self._markup(self._between_turns())[:1] if token in added}
        if channels := has_channels(set(self._special.values())):
            self.end_tokens.add(tokenizer.convert_tokens_to_ids("<|return|>"))
            self.end_tokens.discard(tokenizer.convert_tokens_to_ids("<|end|>"))  # the reasoning ends with it too
        after_question = [token for token in self._markup(self._after_prompt(False)) if token in added]
        self.message_end_tokens = self.end_tokens | {*after_question[:1]}  # such as `[/INST]`, which ends no answer
        self.can_think = self.thinking_changes(None)
        self.always_thinks = channels or self.opens_reasoning(False)
        # Those that no text may become. Qwen's `</think>`, for one, is not among those that it calls special.
        self.markup_tokens = self.end_tokens | (self._special.keys() - {tokenizer.unk_token_id})
        self.markup_tokens |= {
            token
            for token, each in added.items()
            if _MARKUP.fullmatch(each.content) or (each.content.startswith(("<", "[")) and each.content in source)
        }
        self._names = {token: added[token].content for token in added.keys() & {*self.markup_tokens, *self._special}}
        self._guarded_starts = {name if name[0].isalnum() else name[0] for name in (_FIRST, *self._names.values())}
        self._letter = self.encode("a")[0]
        self.reasoning_end = self._tokens(closing_for({each.content for each in added.values()}))

    def _own_source(self) -> str:
        try:
            return str(self.tokenizer.get_chat_template())
        except ValueError as error:
            raise KvtuiError("The model has several chat templates, and no default one. Choose another.") from error

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and each one's span of characters, for text in the middle of other text. None of them is markup."""
        found = self._unmarked(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        if self.markup_tokens.isdisjoint(found["input_ids"]):
            return found["input_ids"], found["offset_mapping"]
        ids, spans = [], []
        for token, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True):
            if token not in self.markup_tokens or end - start < 2:
                ids.append(token)
                spans.append((start, end))
                continue
            for first, last in pairwise((start, (start + end) // 2, end)):  # neither half spells it
                half_ids, half_spans = self.encode(text[first:last])
                ids += half_ids
                spans += [(first + left, first + right) for left, right in half_spans]
        return ids, spans

    def decode(self, ids: list[int]) -> str:
        """Without special tokens, and with any reasoning between `<think>` and `</think>`."""
        if self._reader is None:
            return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True))
        read, piece = self._reader(), self._pieces(special=False)
        return "".join(read(self._special.get(token), piece(token)) for token in ids) + read.held

    def spell(self, token: int) -> str:
        """As it reads in the middle of a text: alone, some lose their leading space. A special one shows its name."""
        backend = self.tokenizer.backend_tokenizer
        return str(backend.decode([*self._letter, token], False).removeprefix(backend.decode(self._letter, False)))

    def piecewise_decoder(self, special: bool = False) -> Callable[[int], str]:
        """Gives each token's text in turn; one that ends inside a character gives it with the next."""
        piece = self._pieces(special)
        if special or self._reader is None:
            return piece
        read = self._reader()
        return lambda token: read(self._special.get(token), piece(token))

    def _pieces(self, special: bool) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=not special)

        def piece(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self.tokenizer.backend_tokenizer, token) or ""
            except Exception:  # a bare one, when a stray byte token spoils the characters before it
                stream = DecodeStream(skip_special_tokens=not special)
                return str(self.tokenizer.backend_tokenizer.decode([token]))

        return piece

    def spelling(self, ids: list[int]) -> tuple[str, NDArray[np.int32]]:
        """Their text, special tokens included, and where each ends in it."""
        pieces = list(map(self.piecewise_decoder(special=True), ids))
        return "".join(pieces), np.cumsum(list(map(len, pieces)), dtype=np.int32)

    def opening(self, system: str | None, thinking: bool = False) -> list[int]:
        """What stands before the context, but for its `lead`."""
        return self._tokens(self._before_context(system, thinking).removesuffix(" "), begins=True)

    def lead(self, system: str | None, thinking: bool = False) -> str:
        """The space, if any, that the template or the tokenizer puts before the context. It joins the first word."""
        before, decode = self._before_context(system, thinking), self.tokenizer.backend_tokenizer.decode
        opening, led = (decode(self._markup(text), False) for text in (before.removesuffix(" "), before + "a"))
        return led[len(opening) : -1]

    def turn(self, prompt: str, first: bool, thinking: bool, joint: str = AFTER_CONTEXT) -> list[int]:
        """From the end of the context, or of the last answer, to where the next answer starts.

        `joint` stands between the context and a first question.
        """
        require_prompt_length(prompt)
        return self._tokens(self._user_message(self.guarded(prompt), first, thinking, joint))

    def before_files(self, first: bool, joint: str) -> list[int]:
        """The part of a turn in front of the files that its message begins with."""
        return self._tokens(self._user_message(_NEXT, first, False, joint).split(_NEXT)[0])

    def after_files(self, prompt: str, thinking: bool) -> list[int]:
        """The rest of that turn."""
        require_prompt_length(prompt)
        return self._tokens(self._user_message(_NEXT + self.guarded(prompt), False, thinking, "").split(_NEXT)[1])

    def _user_message(self, content: str, first: bool, thinking: bool, joint: str) -> str:
        if first:
            return self._render([_FIRST + joint + content], thinking).split(_FIRST)[1]
        return self._render([_FIRST, _ANSWER, content], thinking).split(_ANSWER)[1]

    def answer(self, text: str, thinking: bool) -> list[int]:
        """An earlier answer without its reasoning, to follow `turn`."""
        asked, text = self._after_prompt(thinking), self.guarded(text)
        answered = self._render([_FIRST, _ANSWER, _NEXT], thinking).split(_FIRST)[1].split(_ANSWER)[0]
        if self.opens_reasoning(thinking):
            text = f"\n{CLOSES}\n\n{text}"
        elif answered.startswith(asked):
            text = answered.removeprefix(asked) + text
        before, whole = self._tokens(asked), self._tokens(asked + text)
        return whole[len(before) :] if whole[: len(before)] == before else self._tokens(text)

    def opens_reasoning(self, thinking: bool) -> bool:
        return self._after_prompt(thinking).rstrip().endswith(OPENS)

    def thinking_changes(self, system: str | None) -> bool:
        """granite 3.3's switch is in its own system prompt, so it goes when that is replaced."""
        return self.thinking_needs_prefill(system) or self._after_prompt(True) != self._after_prompt(False)

    def thinking_needs_prefill(self, system: str | None) -> bool:
        """Whether the switch stands before the context."""
        return self._before_context(system, True) != self._before_context(system, False)

    def _before_context(self, system: str | None, thinking: bool) -> str:
        if system and self._render([_FIRST], thinking, _SYSTEM).split(_FIRST)[0].count(_SYSTEM) != 1:
            raise KvtuiError("This model's chat template has no place for a system prompt. Leave --system out.")
        return self._render([_FIRST], thinking, self.guarded(system)).split(_FIRST)[0]

    def _after_prompt(self, thinking: bool) -> str:
        return self._render([_FIRST], thinking).split(_FIRST)[1]

    def _between_turns(self) -> str:
        return self._render([_FIRST, _ANSWER, _NEXT], False).split(_ANSWER)[1].split(_NEXT)[0]

    def guarded(self, value: Any) -> Any:
        """A user's strings, with GUARD after each character that could begin markup.

        The template can then trim, cut or join them, and its own markup is still told from theirs.
        """
        if isinstance(value, dict):
            return {self.guarded(key): self.guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.guarded(item) for item in value]
        for start in sorted(self._guarded_starts, key=len, reverse=True) if isinstance(value, str) else ():
            value = value.replace(start, start[0] + GUARD + start[1:])
        return value

    def _tokens(self, rendered: str, begins: bool = False) -> list[int]:
        """As the tokenizer reads it within the whole chat, except that what was guarded stays text."""
        parts = rendered.split(GUARD)
        text, guarded = "".join(parts), np.cumsum(list(map(len, parts[:-1])))
        found = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, run = list[int](), list[int]()  # a run is the tokens between two of the template's
        run_start, redo = 0, not begins
        for token, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True):
            name = self._names.get(token)
            is_own = name and name.strip() == text[start:end].strip()  # a normaliser can make it of other characters
            if is_own and guarded.searchsorted(start, "right") == guarded.searchsorted(end, "right"):
                ids += [*(self.encode(text[run_start:start])[0] if redo else run), token]
                run, run_start, redo = [], end, False
            else:
                run.append(token)
                redo |= name is not None
        return ids + (self.encode(text[run_start:])[0] if redo else run)

    def _markup(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"])

    def apply(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """`apply_chat_template` as text, on the fixed date."""
        variables = {"add_generation_prompt": True} | variables
        return str(
            self.tokenizer.apply_chat_template(messages, chat_template=self._source, tokenize=False, **variables)
        )

    def _render(self, turns: list[str], thinking: bool, system: str | None = None) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(turns)]
        try:
            text = self.apply(messages, enable_thinking=thinking, thinking=thinking)
        except (jinja2.TemplateError, TypeError) as error:
            way_out = "Leave --system out." if system else "Choose another model."
            raise KvtuiError(f"The model's chat template refused the conversation: {error}. {way_out}") from error
        if any(text.count(name) != "".join(turns).count(name) for name in (_FIRST, _ANSWER, _NEXT)):
            raise KvtuiError(
                "The model's chat template drops or repeats messages, so no context fits in it. Choose another."
            )
        return text
