"""Which `@`s name files, and how paths are completed."""

from pathlib import Path

import pytest

from kvtui.chat.mentions import being_typed, is_in_plain_sight, mentioned, path_completions, typed_paths


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("work/a.py", "work/a.pyc", "work/my notes.txt", "work/src/b.py", "work/.hidden", "outside.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("text")
    monkeypatch.chdir("work")
    Path("link").symlink_to("../outside.txt")


@pytest.mark.parametrize(
    ("question", "paths"),
    [
        ("What is in @a.py?", ["a.py"]),
        ("Compare @a.py's code (@src/b.py), and @a.py.", ["a.py", "src/b.py"]),
        ('@"my notes.txt" and @src/ and @src/*.py!', ["my notes.txt", "src", "src/*.py"]),
        ("Write to me@a.py about @property, a @ b, @. and @* or @src/*.rs", []),
        ("Why `@src` and\n```\n@a.py\n```", []),
        ("@" + "a" * 10_000 + " @\0 @a\0*.py", []),
    ],
)
def test_only_an_at_sign_that_names_files_is_a_mention(question, paths):
    assert [each.paths for each in mentioned(question)] == [str(Path.cwd() / path) for path in paths]


@pytest.mark.parametrize("question", ["Why?\n```\n@paste-1 \n```", "Is `@paste-1` right?", "a:@paste-1,b", "@paste-1"])
def test_a_paste_is_sent_wherever_its_name_stands(question):
    assert [each.paste for each in mentioned(question, {"paste-1": "one", "paste-10": "ten"})] == ["one"]


def test_what_is_hidden_or_leaves_the_working_folder_is_not_in_plain_sight():
    found = mentioned("@src/b.py @.hidden @../outside.txt @link @src/../../outside.txt @../*.txt")
    assert list(map(is_in_plain_sight, found)) == [True, False, False, False, False, False]


def test_paths_are_split_and_completed():
    assert typed_paths("my notes.txt") == ["my notes.txt"]
    assert typed_paths('"my notes.txt" @a.py') == ["my notes.txt", "a.py"]
    typed = ("See @s", "/add a.py src/", '@"my n', "me@s", "@s ", "@")
    assert list(map(being_typed, typed)) == ["s", "src/", '"my n', None, None, ""]
    assert path_completions("") == ["a.py", "a.pyc", "link", '"my notes.txt"', "src/"]
    assert [path_completions(each) for each in (".", "src/", "nowhere/")] == [[".hidden"], ["src/b.py"], []]
