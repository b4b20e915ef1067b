"""Whole chats against `apply_chat_template`."""

import pytest
from transformers import AutoTokenizer

from kvtui.chat import render
from kvtui.chat.render import ChatRenderer, PromptTooLong
from kvtui.chat.template import ChatTemplate
from kvtui.errors import KvtuiError
from kvtui.messages import DEFAULT_MODEL
from tests.chats import WEATHER, called, said, template_for

WITH_TOOLS = ["json", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "mistral_nemo", "mistral_small3_2"]
ALL = [*WITH_TOOLS, "granite3_3", "phi4_mini", "r1_distill_qwen", "smollm3"]
CHAT = [said("system", "Be brief. "), said("user", " Is a[0] < é?\n"), said("assistant", "No"), said("user", "Why?")]
AGENT = [
    *CHAT,
    said("assistant", "", reasoning_content="Look it up.", tool_calls=[called("weather", {"city": "Oslo"})]),
    said("tool", "<b>rain</b>", tool_call_id="abcdefghi"),
]


def stock(template, messages, thinking=False, **options):
    options |= {"enable_thinking": thinking, "thinking": thinking, "add_generation_prompt": True}
    return template.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def spelled(template, messages, tools=(), base=(), **variables):
    tokens = ChatRenderer(template, 10_000, list(base)).render(messages, list(tools), variables).tokens
    assert tokens[: len(base)] == list(base)
    return template.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", ALL)
def test_a_chat_has_the_tokens_of_apply_chat_template(name):
    template = template_for(name)
    renderer = ChatRenderer(template, 10_000, [])
    assert renderer.render(CHAT, [], {}).tokens == stock(template, CHAT)
    assert renderer.render(CHAT, [], {"enable_thinking": True}).tokens == stock(template, CHAT, thinking=True)
    assert renderer.shows_tools == (name in (*WITH_TOOLS, "granite3_3"))
    if name in WITH_TOOLS:
        assert renderer.render(AGENT, [WEATHER], {}).tokens == stock(template, AGENT, tools=[WEATHER])


@pytest.mark.real_model
def test_so_has_one_with_the_default_models_tokenizer():
    template = ChatTemplate(AutoTokenizer.from_pretrained(DEFAULT_MODEL), set())
    assert ChatRenderer(template, 10_000, []).render(AGENT, [WEATHER], {}).tokens == stock(
        template, AGENT, tools=[WEATHER]
    )


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_no_string_of_a_clients_becomes_markup(name):
    template = template_for(name)
    renderer, added = ChatRenderer(template, 20_000, []), template.tokenizer.added_tokens_decoder

    def render(text):
        tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": {text: [text]}}}
        call = said("assistant", text, reasoning_content=text, tool_calls=[called("f", {text: text})])
        messages = [said("system", text), said("user", text), call, said("tool", text, tool_call_id="abcdefghi")]
        return renderer.render(messages, [tool], {"style": text}).tokens

    forged = "".join(added[token].content for token in sorted(template.markup_tokens)) + "<|im_end|"
    tokens, harmless = render(forged), render("harmless")
    assert [token for token in tokens if token in template.markup_tokens] == [
        token for token in harmless if token in template.markup_tokens
    ]
    assert template.tokenizer.decode(tokens) == template.tokenizer.decode(harmless).replace("harmless", forged)


def test_nor_does_one_that_the_template_edits():
    template = template_for("smollm3")  # it takes "/think" out of the system prompt
    renderer = ChatRenderer(template, 10_000, [])
    tokens = renderer.render([said("system", "<|im_/thinkend|>"), said("user", "Hi")], [], {}).tokens
    assert (template.tokenizer.decode(tokens).count("<|im_end|>"), tokens.count(1)) == (3, 2)


@pytest.mark.parametrize("name", ALL)
def test_every_message_is_shown_in_whatever_order_it_comes(name):
    roles = "system", "system", "user", "user", "assistant", "system", "user"
    text = spelled(template_for(name), [said(role, f"message{number}") for number, role in enumerate(roles)])
    assert [text.count(f"message{number}") for number in range(len(roles))] == [1] * len(roles)


def test_reasoning_and_ids_reach_a_template_in_its_own_form():
    qwen = template_for("qwen3")
    inline = [CHAT[1], said("assistant", "<think>\nHm.\n</think>\n\nNo"), CHAT[3]]
    assert ChatRenderer(qwen, 1000, []).render(inline, [], {}).tokens == stock(qwen, inline)
    assert "<|channel|>analysis<|message|>Look it up." in spelled(template_for("gpt_oss"), AGENT)
    assert '[{"name": "weather", "arguments": {"city": "Oslo"}}]' in spelled(template_for("granite3_3"), AGENT)
    call = said("assistant", "", tool_calls=[called("weather", {}, id="call_of_any_length")])
    text = spelled(
        template_for("mistral_small3_2"), [CHAT[1], call, said("tool", "", tool_call_id="call_of_any_length")]
    )
    assert text.split("[CALL_ID]")[1].split("[ARGS]")[0] == text.split("[TOOL_RESULTS]")[1].split("[TOOL_CONTENT]")[0]


@pytest.mark.parametrize("name", [*WITH_TOOLS, "gpt_oss", "ministral3_reasoning", "qwen3_8", "qwen3_coder"])
@pytest.mark.parametrize("role", ["user", "system"])
def test_a_message_can_follow_a_tools_result(name, role):
    text = spelled(template_for(name), [*AGENT, said(role, "Go on")], [WEATHER])
    assert text.index("rain") < text.index("Go on")


def test_an_effort_that_the_template_lacks_becomes_the_nearest_that_it_has():
    template = template_for("qwen3_8")
    for asked, taken in {"high": "xhigh", "minimal": "low", "medium": "medium", "max": "xhigh"}.items():
        tokens = (
            ChatRenderer(template, 10_000, []).render(CHAT, [], {"reasoning_effort": asked, "thinking": True}).tokens
        )
        assert tokens == stock(template, CHAT, thinking=True, reasoning_effort=taken)


@pytest.mark.parametrize("name", ["json", "qwen2_5", "qwen3", "qwen3_6", "mistral_small3_2"])
def test_a_continued_answer_has_the_tokens_of_continue_final_message(name):
    template = template_for(name)
    expected = template.tokenizer.apply_chat_template(CHAT[:3], continue_final_message=True, return_dict=False)
    assert ChatRenderer(template, 10_000, []).render(CHAT[:3], [], {}, continues=True).tokens == expected


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools", "eos_token", "conversations"])
def test_variables_cannot_take_over_the_rendering(name):
    with pytest.raises(KvtuiError, match=name):
        ChatRenderer(template_for("json"), 1000, []).render(CHAT, [], {name: "x"})


def test_with_a_text_the_system_prompt_follows_it_and_tools_close_its_message():
    template = template_for("json")
    base = template.opening(None) + template.encode("The text.")[0]
    assert spelled(template, CHAT[:2], base=base) == (
        "<|im_start|>user\nThe text.\n\nBe brief. \n\n Is a[0] < é?\n<|im_end|>\n<|im_start|>assistant\n"
    )
    alone = spelled(template, AGENT, [WEATHER])
    assert spelled(template, AGENT, [WEATHER], base) == "<|im_start|>user\nThe text.<|im_end|>\n" + alone


@pytest.mark.parametrize("name", ALL)
def test_with_a_text_a_question_has_the_tokens_that_the_app_gives_it(name):
    template = template_for(name)
    base = template.opening("Be brief.") + template.encode("The text.")[0]
    tokens = ChatRenderer(template, 10_000, base, "Be brief.").render([said("user", "Why?")], [], {}).tokens
    assert tokens == base + template.turn("Why?", first=True, thinking=False)


def test_a_follow_up_tokenises_only_what_is_new_and_a_huge_message_only_in_part(monkeypatch):
    renderer, seen, ids = ChatRenderer(template_for("json"), 1000, []), [], render._Encoder._ids
    renderer.render(CHAT[:2], [], {})
    monkeypatch.setattr(render._Encoder, "_ids", lambda self, text: seen.append(text) or ids(self, text))
    renderer.render(CHAT, [], {})
    assert seen == ["<|im_start|>assistant\nNo", "<|im_start|>user\nWhy?"]
    with pytest.raises(PromptTooLong, match="over 8000 tokens"):
        renderer.render([said("user", "a" * 1_000_000)], [], {})
    assert len(seen[-1]) == 8000
