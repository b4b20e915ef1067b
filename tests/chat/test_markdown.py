"""The tree of an answer's Markdown, and the two exports that draw it."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kvtui.chat.markdown import code_blocks, parse, split_reasoning
from kvtui.recording.export.answers import answer_html
from kvtui.recording.export.markdown import rewritten
from kvtui.units import printable

PARTS = (
    *("a", "b c", "1", "é", "\n", "\n", "\n\n", "\r\n", " ", "    ", "\t", "\0", "\xa0", *"*_`|\\#[]<>:!(", "**", "__"),
    *("``", "```", "````", "```py\n", "~~", "~~~\n", "| a | b |\n|---|:-:|\n", "\\|", "# ", "> ", "- ", "1. ", "---"),
    *("](u)", "](http://a.io/(x))", "![", "![a](http://a.io/i.png)", "]: http://a.io", "http://a.io/", "www.a.io"),
    *("<http://a.io/%41>", "<img src=x>", "<!--", "<script>", "&amp;", "&lt;b>", "&#10;", "&#33;"),
)
ANSWERS = st.lists(st.sampled_from(PARTS), max_size=14)
OTHER_PARSER = MarkdownIt("gfm-like")  # with raw HTML, images and bare links, as a viewer has them
WRITTEN = """\
#### Steps

Call `__init__`, **not *this* one**, if a < b and snake_case [1] & so on. See [it](https://a.io/x).

3. One
   - nested
4. Two
   ```sh
   make
   ```

> ~~Old~~

| Name | Size |
| :-- | --: |
| `a\\|b` | 12 |"""


def nodes(answer):
    return [node for block in parse(answer) for node in block.walk()]


def letters(text):
    return re.sub(r"[\s*~]", "", text)


class Spans(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.tokens, self.token = set(), {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "span":
            self.tokens.setdefault(token := int(dict(attributes)["data-token"]), "")
            self.token = token

    def handle_endtag(self, tag):
        self.token = None if tag == "span" else self.token

    def handle_data(self, data):
        if self.token is not None:
            self.tokens[self.token] += data


@settings(max_examples=300, deadline=None)
@given(ANSWERS)
def test_each_shown_character_stands_at_its_offset(parts):
    answer = "".join(parts)
    shown = [pair for node in nodes(answer) for pair in zip(node.text, node.offsets, strict=True)]
    assert [offset for _, offset in shown] == sorted(offset for _, offset in shown)
    assert all(
        character.isspace() or answer[offset] in (character, ";") or character == "\\" for character, offset in shown
    )


@pytest.mark.parametrize(
    "text",
    [
        "__init__ and __name__",
        "2*3*4",
        "x**2 + y**2",
        "<b>a</b>",
        "![a *b*](x.png)",
        "[1]: http://a.io",
        ">" * 99 + "a",
    ],
)
def test_what_would_be_hidden_or_fetched_stays_text(text):
    assert [(node.kind, node.text) for node in nodes(text)] == [("paragraph", ""), ("text", text)]


def test_a_table_keeps_the_cells_that_its_heading_lacks():
    assert parse("| a |\n|---|\n| x | y |")[0].children[1].plain() == "x | y"


def test_code_is_given_as_it_was_written():
    answer = "1. So:\n   ```py\n   if a:\r\n   \tb  \n   ```\n````\n```\n````\n~~~\nopen"
    assert code_blocks(answer) == ["if a:\r\n\tb  \n", "```\n", "open"]


@pytest.mark.parametrize(
    ("answer", "thinking", "parts"),
    [("<think>a</think>\nb", False, "ab"), ("a</think>b", True, "ab"), ("a", True, ("a", "")), ("b", False, ("", "b"))],
)
def test_reasoning_is_told_from_the_reply(answer, thinking, parts):
    reasoning, reply = split_reasoning(answer, thinking)
    assert (answer[reasoning], answer[reply:]) == tuple(parts)


def test_plain_markdown_is_exported_as_it_was_written_but_for_its_headings():
    assert rewritten(WRITTEN[3:]) == WRITTEN


@settings(max_examples=400, deadline=None)
@given(ANSWERS)
def test_another_parser_finds_the_same_code_and_text_in_an_export_and_no_html_or_image(parts):
    answer = printable("".join(parts))
    *tokens, _, end, _ = OTHER_PARSER.parse(rewritten(answer) + "\n\nThe end")
    inlines = [child for token in tokens for child in token.children or []]
    assert (end.content, end.level) == ("The end", 1)
    assert not {"html_block", "html_inline", "image"} & {token.type for token in (*tokens, *inlines)}
    assert all(re.match("https?://|mailto:", token.attrs["href"]) for token in inlines if token.type == "link_open")
    fences = [token.content.rstrip("\n") for token in tokens if token.type == "fence"]
    assert fences == [code.rstrip("\n") for code in code_blocks(answer)]
    if not any(node.kind == "link" for node in nodes(answer)):
        shown = "".join(node.text for node in nodes(answer) if node.kind != "fence")
        assert letters("".join(token.content for token in inlines)) == letters(shown)


@settings(max_examples=200, deadline=None)
@given(ANSWERS, st.booleans())
def test_on_the_page_every_token_has_a_span_that_holds_only_its_own_text(parts, thinking):
    found = Spans(answer_html(parts, 7, thinking))
    assert list(found.tokens) == list(range(7, 7 + len(parts)))
    assert not found.tags & {"img", "script", "b"}
    for token, text in found.tokens.items():
        assert "&" in parts[token - 7] or set("".join(text.split())) <= {*parts[token - 7], "\\"}
