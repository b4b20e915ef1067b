import glob
import os
import random
import subprocess

import pytest

from kvtui.corpus import walk
from kvtui.corpus.datasets import load_corpus, load_sources
from kvtui.corpus.files import read_text
from kvtui.errors import KvtuiError
from kvtui.job import Job
from tests.documents import git, needs_git, text_of, write


def load(*sources):
    return load_sources([str(source) for source in sources], {}, Job())


def read(*sources):
    corpus = load(*sources)
    return [document.name for document in corpus.documents if text_of(document)], corpus.skipped


def test_a_huge_binary_is_refused_unread(tmp_path):
    with (tmp_path / "disk.img").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(KvtuiError, match="binary"):
        load(tmp_path / "disk.img")
    with pytest.raises(KvtuiError, match=r"holds 68.7 GB, and the limit .* is 64.0 MB"):
        read_text(tmp_path / "disk.img")


@needs_git
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("is_repository", [True, False])
def test_the_files_are_those_that_git_lists(tmp_path, seed, is_repository):
    patterns = (
        "*.log !keep.log /a.txt build/ !build/ build /build/* build/** **/deep src/**/a.txt * !*/ !*.txt !src !deep/ "
        "*/ !build/a.txt [ab].* ?.log src/* !a.txt #a.txt deep/*.log ! / \\ **/ src/**/ ** [[:digit:]]*.txt "
        "[![:alpha:]]* [^a]*.txt ?[[:punct:]]log [[:upper:][:digit:]].* [[a].txt B.LOG"
    )
    rng, root = random.Random(seed), tmp_path / "repo"
    folders = ["", "build/", "src/", "src/build/", "src/deep/", "build/deep/", "src/deep/src/"]
    files = [folder + name for folder in folders for name in ("a.txt", "b.log", "keep.log", "1.txt")]
    write(root, dict.fromkeys(files, "text"))
    write(root, {f"{f}.gitignore": "\r\n".join(rng.sample(patterns.split(), 4)) for f in ("", "src/", "build/")})
    write(tmp_path, {"everywhere": rng.choice(patterns.split())})
    git(root, "init")
    git(root, "config", "core.ignoreCase", str(is_repository and seed % 5 == 0))
    if is_repository:
        git(root, "config", "core.excludesFile", str(tmp_path / "everywhere"))
        git(root, "add", "--force", *rng.sample(files, 3))
    listed = git(root, "ls-files", "--cached", "--others", "--exclude-standard").split()
    if not is_repository:
        (root / ".git").rename(tmp_path / "gone")
    assert set(read(root)[0]) == {name for name in listed if not name.endswith(".gitignore")}  # untracked and hidden


@needs_git
@pytest.mark.parametrize("pattern", ["?.txt", "??.txt", "[é].txt", "[!a].txt", "/voilà", "É.txt", "[é][é].txt"])
def test_patterns_match_bytes_as_in_git(tmp_path, pattern):
    root = tmp_path / "dépôt"
    write(root, dict.fromkeys(["é.txt", "e.txt", "日.txt", "voilà"], "text") | {".gitignore": pattern})
    git(root, "init")
    git(root, "config", "core.ignoreCase", "true")
    listed = git(root, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert set(read(root)[0]) == set(listed) - {".gitignore"}


@needs_git
def test_a_folder_of_a_repository_follows_its_rules_unless_it_is_itself_ignored(tmp_path):
    write(tmp_path, {".gitignore": "*.log\n/src/gen/", "env/.gitignore": "*", "env/lib/a.py": "a", "logs/a.log": "a"})
    write(tmp_path / "src", {"a.txt": "a", "b.log": "b", "gen/c.txt": "c", "gen/d.log": "d", "gen/deep/e.txt": "e"})
    write(tmp_path / "src", {"new/f.log": "f", "new/g.txt": "g", "own/h.log": "h"})
    git(tmp_path, "init")
    git(tmp_path / "src/own", "init")
    assert read(tmp_path / "src")[0] == ["a.txt", "new/g.txt", "own/h.log"]
    assert read(tmp_path / "src/gen")[0] == ["c.txt", "deep/e.txt"]
    assert read(tmp_path / "src/gen/deep")[0] == ["e.txt"]
    assert read(tmp_path / "env/lib")[0] == ["a.py"]
    assert read(tmp_path / "*/a.log")[0] == ["logs/a.log"]
    assert not load(tmp_path / "src/gen/deep").notes


def test_outside_a_repository_a_list_of_what_to_keep_reaches_into_folders(tmp_path):
    write(tmp_path, {".gitignore": "*\n!*/\n!*.py", "a.py": "a", "b.c": "b", "src/c.py": "c", "src/d.c": "d"})
    assert read(tmp_path)[0] == ["a.py", "src/c.py"]


@needs_git
def test_the_global_ignore_file_counts_where_git_lists_nothing(tmp_path):
    write(root := tmp_path / "repo", {".gitignore": "out/", "out/a.own": "a", "out/b": "b", "only/c.own": "c"})
    write(tmp_path, {"everywhere": "*.own\nmine/", "repo/mine/d.md": "d", "repo/e.md": "e"})
    git(root, "init")
    git(root, "config", "core.excludesFile", str(tmp_path / "everywhere"))
    assert [read(root / name)[0] for name in ("out", "only", "**/*.md")] == [["b"], [], ["e.md"]]


@needs_git
def test_the_index_may_name_what_is_not_on_disk(tmp_path):
    write(tmp_path, {"deleted": "a", "far/sparse": "b", "near/kept": "c"})
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "first")
    git(tmp_path, "sparse-checkout", "set", "near")
    git(tmp_path, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},unfetched")
    (tmp_path / "deleted").unlink()
    write(tmp_path, {"unfetched/note": "d"})
    assert read(tmp_path) == (["near/kept", "unfetched/note"], {".git/": "version control"})


@needs_git
def test_git_is_asked_once_and_what_it_cannot_list_is_not_called_ignored(tmp_path, monkeypatch):
    write(tmp_path, {".gitignore": "build/", "src/deep/a": "a", "build/b": "b"})
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    git(tmp_path, "init")
    git(tmp_path, "add", ".gitignore")
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **more: commands.append(command) or run(command, **more))
    skipped = {".git/": "version control", "build/": "ignored by .gitignore", "pipe": "not a regular file"}
    assert read(tmp_path) == ([".gitignore", "src/deep/a"], skipped)
    assert ["ls-files" in command for command in commands] == [True]


@needs_git
def test_a_repositorys_own_settings_run_no_program(tmp_path):
    write(tmp_path, {"a": "text"})
    git(tmp_path, "init")
    git(tmp_path, "add", "a")
    git(tmp_path, "config", "core.fsmonitor", "touch ran;")
    assert read(tmp_path)[0] == ["a"]
    assert not (tmp_path / "ran").exists()


def test_without_git_the_ignore_files_still_count_and_a_note_says_what_does_not(tmp_path, monkeypatch):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "[[:digit:]]*.txt\n.*", "1.txt": "a", "notes.txt": "b"})
    monkeypatch.setenv("PATH", "")
    assert read(tmp_path)[0] == ["notes.txt"]
    assert [note.partition(",")[0] for note in load(tmp_path).notes] == [f"git is missing or will not open {tmp_path}"]


def test_parent_rules_apply_up_to_the_repository_root(tmp_path):
    write(tmp_path, {".gitignore": "*.txt", "repo/.git/HEAD": "", "repo/.gitignore": "*.log\n/src/gen/"})
    write(tmp_path / "repo/src", {"a.txt": "a", "b.log": "b", "gen/c.txt": "c"})
    assert read(tmp_path / "repo/src")[0] == ["a.txt"]
    assert read(tmp_path / "repo/src/gen")[0] == ["c.txt"]  # ignored, but asked for by name


def test_each_skip_has_its_reason_and_the_rest_is_sorted(tmp_path):
    key = "-----BEGIN RSA PRIVATE KEY-----\n" + "A" * 64
    write(tmp_path, {"z.txt": "z", "a/b.txt": "b", ".env.example": "A=", ".env": "A=1", "deploy": key, "blank": "\n"})
    write(
        tmp_path,
        {".git/HEAD": "x", "a.png": b"\x89PNG\r\n\x1a\n\0", "c/manifest.json": "{}", "c/kv.safetensors": b"\0"},
    )
    os.mkfifo(tmp_path / "pipe")
    for link, target in {"a/up": "..", "self": "self", "twin": "a", "broken": "gone", "settings": ".env"}.items():
        (tmp_path / link).symlink_to(target)
    names, skipped = read(tmp_path)
    assert names == ["a/b.txt", "z.txt"]
    assert skipped == {
        ".env": "may hold secrets",
        ".env.example": "hidden, and not tracked by git",
        ".git/": "version control",
        "a.png": "binary",
        "a/up/": "symlink loop",
        "blank": "empty",
        "broken": "unreadable (No such file or directory)",
        "c/": "cache folder",
        "deploy": "holds a private key",
        "pipe": "not a regular file",
        "self": "symlink loop",
        "settings": "may hold secrets",
        "twin/": "link to a folder that is already listed",
    }


def test_a_file_that_vanishes_before_its_turn_is_skipped_once(tmp_path):
    write(tmp_path, {"a": "text"})
    corpus = load(tmp_path)
    (tmp_path / "a").unlink()
    assert text_of(corpus.documents[0]) == text_of(corpus.documents[0]) == ""
    assert list(corpus.skipped) == ["a"]


def test_what_programs_wrote_is_skipped_and_long_paragraphs_are_not(tmp_path):
    generated = {
        "Cargo.lock": "lock file",
        "package-lock.json": "lock file",
        "go.sum": "lock file",
        "~$draft.docx": "lock file",
        "jquery.min.js": "minified",
        "app.js.map": "minified",
        "bundle.js": "minified",
        "logo.svg": "image",
    }
    write(tmp_path, dict.fromkeys(generated, "/* licence */\n" + "a(b);" * 900))
    write(tmp_path, {"node_modules/x.js": "x", "env/pyvenv.cfg": "x", "lock.py": "x", "novel.txt": "word " * 9000})
    write(tmp_path, {"app.js": "call(it);\n" * 300 + f"const icon = '{'A' * 1500}';\n"})
    installed = dict.fromkeys(["env/", "node_modules/"], "installed packages")
    assert read(tmp_path) == (["app.js", "lock.py", "novel.txt"], generated | installed)
    assert read(tmp_path / "Cargo.lock") == (["Cargo.lock"], {})  # named alone


def test_a_folder_inside_an_ignored_one_is_read_when_it_is_named(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*.log", "env/.gitignore": "*"})
    write(tmp_path / "env/lib/package", {"a.py": "a", "b.log": "b"})
    assert read(tmp_path / "env/lib/package")[0] == ["a.py"]


def test_chapters_are_read_in_the_order_of_their_numbers(tmp_path):
    names = ["ch2.md", "ch9/a.md", "ch9.md", "ch10.md"]
    write(tmp_path, dict.fromkeys(names, "text"))
    assert read(tmp_path)[0] == names


@pytest.mark.parametrize("pattern", ["*.md", "**/*.md", "*/*.py", "s*/**/?.py", "**/[ab].*", ".*", "**/deep/*", "**"])
def test_a_glob_finds_what_pythons_own_does(tmp_path, pattern):
    root = tmp_path / "my [old] notes"
    folders = ("", "src/", "src/deep/", ".hidden/", "docs/deep/er/")
    write(root, {f"{folder}{name}": "text" for folder in folders for name in ("a.md", "b.py", "cc.py", ".d.md")})
    matches = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    expected = {path for match in matches for path in (match, *match.rglob("[!.]*")) if path.is_file()}
    assert {root / name for name in read(f"{root}/{pattern}")[0]} == expected


def test_a_glob_enters_no_ignored_folder_and_takes_no_secret(tmp_path):
    write(tmp_path, {".gitignore": "*.yml\nbuild/", "a.yml": "a", "build/b.yml": "b", "secrets.yml": "key"})
    (tmp_path / "up").symlink_to(".")
    skipped = {"build/": "ignored by .gitignore", "secrets.yml": "may hold secrets", "up/": "symlink loop"}
    assert read(tmp_path / "**/*.yml") == (["a.yml"], skipped)


def test_a_name_that_exists_is_no_pattern(tmp_path):
    write(tmp_path, {"[a] b*.txt": "this", "a b.txt": "not this"})
    assert text_of(load(tmp_path / "[a] b*.txt").documents[0]) == "this"


def test_several_sources_keep_their_order_and_get_names_of_their_own(tmp_path):
    write(tmp_path, {"z/a.md": "1", "one/mod.rs": "2", "two/mod.rs": "3", "tests/a.md": "4", "id_rsa": "5"})
    sources = [tmp_path / name for name in ("z", "one/mod.rs", "two/mod.rs", "tests", "z/a.md", "id_rsa")]
    assert read(*sources) == (["a.md", "mod.rs", "two/mod.rs", "tests/a.md"], {"id_rsa": "may hold secrets"})
    assert [text_of(document) for document in load(*sources).documents] == list("1234")


def test_too_many_files_are_refused_with_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MOST_ENTRIES", 10)
    write(tmp_path, {f"{folder}/{number}": "text" for folder in "ab" for number in range(4)})
    assert len(read(tmp_path)[0]) == 8
    write(tmp_path, {"b/one more": "text"})
    with pytest.raises(KvtuiError, match="limit of 10 files and folders"):
        load(tmp_path)


def test_secrets_and_packages_stay_out_however_they_are_named(tmp_path):
    secrets = [".env~", ".env-production", ".env_local", ".envrc.local", "app.env.local"]
    wanted = ["app.env.example", "jest.env.js", "readme"]
    write(tmp_path, {f"src/{name}": "text" for name in secrets + wanted} | {".aws/config": "k", "node_modules/a": "a"})
    (tmp_path / "src/link").symlink_to(tmp_path / ".aws/config")
    corpus = load_corpus(f"{tmp_path / 'node_modules'}\n{tmp_path / 'src'}", 100, len, tmp_path)
    assert [document.name for document in corpus.documents] == wanted
    assert set(corpus.skipped) == {*secrets, "link", "node_modules/"}
