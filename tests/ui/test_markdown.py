"""An answer as rows, and what a selection of them copies."""

import random

import pytest

from kvtui import messages as m
from kvtui.ui.inspector.answers import AnswerTokens
from kvtui.ui.widgets.entries import AnswerEntry
from kvtui.ui.widgets.rows import ADDED, Row

CODE = 'def f(x):\r\n\tif x:  \r\n\r\n\t\treturn "a long line of code that has to wrap"\r\n'
ANSWER = f"""# Title

Call __init__ with **care** and `x`, as [the notes](http://a.b/c) say. <b>![i](u)</b>

9. nine
10. ten, which is long enough to wrap
    - inner

      ```sh
      cd  here
        ls
      ```

```python
{CODE}```

| name | n |
|---|--:|
| 日本語 | 7 |

> quoted
"""


def entry_of(text, running=False):
    entry = AnswerEntry(AnswerTokens(0, 0, running), thinking=False)
    entry.text = text
    return entry


def texts(rows):
    return [row.text.rstrip() for row in rows]


def test_each_kind_of_block_is_drawn():
    assert texts(entry_of(ANSWER).rows(32)) == [
        *("Title", ""),
        *("Call __init__ with care and x,", "as the notes (http://a.b/c) say.", "<b>![i](u)</b>", ""),
        *(" 9. nine", "10. ten, which is long enough to", "    wrap", "    ◦ inner", ""),
        *("       sh                  copy", "       cd  here", "         ls", ""),
        *(" python                    copy", " def f(x):", "     if x:", ""),
        *('         return "a long line', '↪of code that has to wrap"', ""),
        *("name   │ n", "───────┼──", "日本語 │ 7", ""),
        *("▌ quoted", ""),
    ]


def test_code_is_coloured_by_its_language_and_no_style_comes_from_the_model():
    rows = entry_of("```python\nif x: return 'y'\n```\n\n[a](x) [@click=app.quit]b").rows(40)
    line = rows[1]
    assert len({line.styles[line.text.index(part)] for part in ("if", "x", "'y'")}) == 3
    assert line.styles[line.text.index("if")] == line.styles[line.text.index("return")]
    assert rows[3].text == "a (x) [@click=app.quit]b"
    assert not any("@" in style or "link" in style for style in rows[3].styles)


def test_a_table_wraps_its_wide_columns_and_then_becomes_records():
    table = "| id | what it is | who |\n|---|---|---|\n| 1 | a very long cell indeed | Ann |\n| 2 | short | Bo |"
    assert texts(entry_of(table).rows(23))[2:5] == [
        "1  │ a very long  │ Ann",
        "   │ cell indeed  │",
        "───┼──────────────┼────",
    ]
    assert texts(entry_of(table).rows(16))[:4] == ["id: 1", "what it is: a", "very long cell", "indeed"]


def test_streaming_draws_what_the_text_so_far_would_by_itself():
    growing = entry_of("", running=True)
    for length in range(len(ANSWER) + 1):
        growing.text = ANSWER[:length]
        growing.changed()
        assert growing.rows(32) == entry_of(ANSWER[:length], running=True).rows(32), length


def test_any_text_fits_any_width_and_every_letter_is_shown_where_it_says():
    chance = random.Random(0)
    parts = [
        "\n",
        "\n\n",
        " ",
        "    ",
        "\t",
        "- ",
        "1. ",
        "> ",
        "# ",
        "```\n",
        "`",
        "**",
        "|",
        "|-|-|\n",
        "\x1b",
        "\r\n",
    ]
    for _ in range(400):
        text = "".join(chance.choices([*parts, "word", "語", "x" * 30], k=25))
        width = chance.choice([12, 20, 75])
        rows = entry_of(text).rows(width)
        assert all(row.width <= width and row.text.isprintable() for row in rows), (text, width)
        shown = {at: each for row in rows for each, at in zip(row.text, row.offsets, strict=True) if at != ADDED}
        letters = {at: each for at, each in enumerate(text) if each.isalpha()}
        assert {at: each for at, each in shown.items() if each.isalpha()} == letters, (text, width)


@pytest.mark.parametrize(
    ("first", "last", "copied"),
    [
        ("Title", "quoted", ANSWER.rstrip()),
        ("def", 'wrap"', CODE.rstrip()),
        ("cd", "ls", "cd  here\n  ls"),
        ("ten", "wrap", "ten, which is long enough to wrap"),
        ("care", "care", "care"),
        ("care", "and x", "**care** and `x`"),
        ("http", "b/c", "http://a.b/c"),
        ("inner", "ls", "    - inner\n\n      ```sh\n      cd  here\n        ls\n      ```"),
    ],
)
def test_a_selection_copies_what_was_written(first, last, copied):
    entry = entry_of(ANSWER)
    flat = Row.joined(entry.rows(32))
    start = flat.text.index(first)
    assert entry.selected([flat[start : flat.text.index(last, start) + len(last)]]) == copied


@pytest.mark.parametrize(("support", "marked"), [(0.1, True), (0.9, False), (None, False)])
def test_only_weak_support_is_marked(support, marked):
    entry = entry_of("")
    entry.finish(m.Answered("?", "Paris.", [], 0, None, None, 0, "end", support=support))
    assert [row[:14] for row in texts(entry.rows(75))] == ["Paris.", *["! Weak support"] * marked, ""]


@pytest.mark.parametrize(
    ("error", "foot"),
    [
        (None, []),
        (0.0042, ["about 0.4% from exact attention"]),
        (
            0.08,
            ["! Unusually high error. F8 compares this answer with full attention.", "about 8.0% from exact attention"],
        ),
    ],
)
def test_the_error_bar_is_in_plain_words_and_a_high_one_offers_to_compare(error, foot):
    entry = entry_of("")
    entry.finish(m.Answered("?", "Paris.", [], 0, None, None, 0, "end", estimated_error=error))
    assert texts(entry.rows(75)) == ["Paris.", *foot, ""]


def test_the_reply_and_its_code_leave_the_reasoning_out():
    entry = entry_of("")
    entry.finish(m.Answered("?", "<think>\n```\nno\n```\n</think>\n\nUse\n```\nyes\n```", [], 0, None, None, 0, "end"))
    assert (entry.reply, [code for _, code in entry.code_blocks()]) == ("Use\n```\nyes\n```", ["yes\n"])
