"""Chat templates with tools and reasoning, and byte tokenizers that have their markup."""

import re
from pathlib import Path

import pytest
from tokenizers import AddedToken

from kvtui.chat.template import ChatTemplate
from kvtui.model.loading.random_models import byte_tokenizer

PUBLISHED = Path(__file__).parents[2] / "shared/data/templates"
_TURNS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ style }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
OWN = {
    "json": _TURNS.replace("CALL", "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
    "bare": _TURNS.replace(
        "CALL", '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    ),
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "enum": ["Oslo", "Lima"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}
WRITE = {
    "type": "function",
    "function": {
        "name": "write",
        "description": "Write a file",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}, "lines": {"type": "array"}}},
    },
}


def tokenizer_for(name, vocabulary=None, tags=True):
    """Without `tags`, `<think>` and the like are spelled in bytes. A `vocabulary` is filled up with numbers."""
    if name not in OWN and not PUBLISHED.is_dir():
        pytest.skip("../shared/data/templates is absent")
    source = OWN.get(name) or (PUBLISHED / f"{name}.jinja").read_text(encoding="utf-8")
    special = sorted(set(re.findall(r"<[|｜][\w▁/]+[|｜]>|\[/?[A-Z_]{4,}\]", source)) - {"<|im_start|>", "<|im_end|>"})
    plain = ["<think>", "</think>", "<tool_call>", "</tool_call>"] * tags
    tokenizer = byte_tokenizer(vocabulary - len(special) - len(plain) if vocabulary else 0)
    # Phi-4's markup takes the whitespace after it.
    tokenizer.add_tokens([AddedToken(each, special=True, rstrip=name == "phi4_mini") for each in special], True)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in plain])
    tokenizer.chat_template = source
    return tokenizer


def template_for(name, **options):
    return ChatTemplate(tokenizer_for(name, **options), set())


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(name, arguments, id="abcdefghi"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
