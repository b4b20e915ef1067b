import shutil
import socket
import threading

import pytest

from kvtui.corpus import datasets
from kvtui.corpus.datasets import load_corpus, refresh_clones
from kvtui.corpus.names import join_sources
from kvtui.errors import Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from tests.documents import git, needs_git, text_of, write

pytestmark = needs_git
RUST = ["lib/segment/src/index/hnsw.rs", "lib/segment/src/a.rs", "src/main.rs", "lib/api/grpc.rs"]


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "my $(repo); x"
    write(folder, dict.fromkeys(RUST, "old") | {"README.md": "old", "Cargo.lock": "lock"})
    write(tmp_path, {"private.txt": "not for the model"})
    (folder / "link.txt").symlink_to(tmp_path / "private.txt")
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "first")
    git(folder, "tag", "v1.15.5")
    write(folder, {"src/main.rs": "new"})
    git(folder, "commit", "-am", "second")
    write(folder, {"uncommitted.txt": "text"})
    return folder


def names_in(folder):
    return [path.name for path in folder.iterdir()]


def texts(dataset, tmp_path, job=None):
    corpus = load_corpus(dataset, 100, len, tmp_path / "downloads", job)
    return {document.name: text_of(document) for document in corpus.documents}


def test_a_url_is_cloned_once_and_then_needs_no_server(repository, tmp_path):
    url = f"file://{repository}"
    found = texts(url, tmp_path)
    assert set(found) == {*RUST, "README.md"}
    assert (found["src/main.rs"], texts(f"{url}#v1.15.5", tmp_path)["src/main.rs"]) == ("new", "old")
    shutil.rmtree(repository)
    assert texts(url, tmp_path) == found
    assert set(texts(str(tmp_path), tmp_path)) == {"private.txt"}  # the clones are no part of a folder's text


def test_a_clones_links_and_submodules_are_listed(repository, tmp_path):
    git(repository, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    git(repository, "commit", "-m", "third")
    assert load_corpus(f"file://{repository}", 100, len, tmp_path / "downloads").skipped == {
        ".git/": "version control",
        "Cargo.lock": "lock file",
        "link.txt": "a link in a clone",
        "vendor/": "a submodule that is not fetched",
    }


def test_refreshing_fetches_again_and_a_failure_keeps_the_copy(repository, tmp_path):
    url = f"file://{repository}"
    texts(url, tmp_path)
    write(repository, {"src/main.rs": "newest"})
    git(repository, "commit", "-am", "third")
    assert texts(url, tmp_path)["src/main.rs"] == "new"
    refresh_clones(url, tmp_path / "downloads", Job())
    shutil.rmtree(repository)
    with pytest.raises(KvtuiError, match="could not clone"):
        refresh_clones(url, tmp_path / "downloads", Job())
    assert texts(url, tmp_path)["src/main.rs"] == "newest"
    with pytest.raises(UsageError, match="no git URL"):
        refresh_clones(str(tmp_path), tmp_path / "downloads", Job())


def test_qdrant_is_the_rust_source_at_its_tag_with_the_index_first(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "QDRANT", f"file://{repository}#{datasets.QDRANT.partition('#')[2]}")
    assert list(texts("qdrant", tmp_path).items()) == [(name, "old") for name in RUST]


@pytest.mark.parametrize(("ending", "cause"), [("-gone", "does not appear"), ("#v9", "v9"), ("#--bare", "--bare")])
def test_a_failed_clone_says_why_and_leaves_nothing(repository, tmp_path, ending, cause):
    with pytest.raises(KvtuiError, match=f"could not clone .*: .*{cause}"):
        texts(f"file://{repository}{ending}", tmp_path)
    assert set(names_in(tmp_path / "downloads/git")) == {"CACHEDIR.TAG", ".gitignore"}


@pytest.mark.parametrize("source", ["--upload-pack=touch ran", "ext::touch ran", "-oProxyCommand=touch ran@host:x"])
def test_what_git_would_obey_is_only_a_path(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KvtuiError, match="no file or folder"):
        texts(source, tmp_path)
    write(tmp_path, {source: "text"})
    assert texts(source, tmp_path) == {source: "text"}
    assert names_in(tmp_path) == [source]


def test_a_clone_that_hangs_can_be_stopped(tmp_path, monkeypatch):
    monkeypatch.delenv("GIT_PROXY_COMMAND", raising=False)
    job = Job()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        accepted = []
        threading.Thread(target=lambda: (accepted.append(silent.accept()[0]), job.stop()), daemon=True).start()
        with pytest.raises(Interrupted):
            texts(f"git://127.0.0.1:{silent.getsockname()[1]}/a.git", tmp_path, job)
    with accepted[0] as connection:
        connection.settimeout(5)
        while connection.recv(4096):  # it ends only once git has
            pass
    assert set(names_in(tmp_path / "downloads/git")) == {"CACHEDIR.TAG", ".gitignore"}


def test_a_clone_leaves_the_index_of_a_hooks_repository_alone(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "index"))
    assert texts(f"file://{repository}", tmp_path)["src/main.rs"] == "new"
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("who", ["me:hunter2", "hunter2"])
def test_a_password_in_a_url_is_refused_and_not_repeated(who):
    with pytest.raises(UsageError, match="holds a password") as refusal:
        join_sources(["notes", f"https://{who}@example.invalid/a.git"])
    assert "hunter2" not in str(refusal.value)
    assert join_sources(["ssh://git@example.invalid:22/a.git"])
