import json

import pytest

from kvtui.corpus.filters import CACHE_TAG
from kvtui.errors import KvtuiError
from tests.documents import git, load, needs_git, text_of, write

HIDDEN, OUTSIDE = "hidden, and not tracked by git", "a link that leaves the named folders"
SECRETS = [
    *(".docker/config.json", ".config/gh/hosts.yml", ".vault-token", ".bash_history", ".zsh_history", ".my.cnf"),
    *("terraform.tfvars", "prod.auto.tfvars.json", "terraform.tfstate.backup", "terraform.tfstate.1700000000.backup"),
    *("secrets/db_password", "deploy/secrets/prod/token.yml", "db_password.txt", "aws/credentials", "kubeconfig"),
    *("server.key.bak", "server.key~", "server.key.old.1", "#server.key#", "server.pem.2026-01-02", "id_rsa.orig"),
    *("secrets (1).json", "secrets - Copy.yml", "credentials.old.json", "Copy of secrets.toml", ".netrc.bak"),
    *(".docker/config.json.bak", "wp-config.php.save", "client_secret_12.json", "service-account.json", "prod.env"),
    *("id_ed25519_work", "AuthKey_AB12.p8", "vpn.ovpn", ".m2/settings.xml", ".cache/huggingface/token", ".s3cfg"),
    *("server.key.txt", "id_rsa.txt", "prod.env.txt"),
]
ORDINARY = [
    *("chamber_of_secrets.txt", "secrets.py", "pkg/secrets/store.go", "docs/secrets.md", "secrets/README.md"),
    *("app/reset-password/page.tsx", "mail/reset_password.txt", "config.json", "hosts.yml", "tokens.json"),
    *("history.json", "id_rsa.pub", "terraform.tfvars.example", ".env.example", "notes.txt.bak", "key.md", "2024"),
]


def read(*sources):
    corpus = load(*sources)
    return {document.name for document in corpus.documents if text_of(document)}, corpus.skipped


@needs_git
def test_secrets_and_their_backups_are_skipped_though_git_tracks_them(tmp_path):
    write(tmp_path, dict.fromkeys(SECRETS + ORDINARY, "text"))
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    skipped = dict.fromkeys(SECRETS, "may hold secrets") | {".git/": "version control"}
    assert read(tmp_path) == (set(ORDINARY), skipped)


def test_only_the_named_folder_and_those_below_make_a_file_secret(tmp_path):
    write(tmp_path, {"secrets/novel/1.txt": "a", ".docker/config.json": "b", ".docker/notes": "c"})
    assert read(tmp_path / "secrets/novel") == ({"1.txt"}, {})
    assert read(tmp_path / ".docker") == ({"notes"}, {"config.json": "may hold secrets"})


@needs_git
def test_a_hidden_file_is_read_only_if_it_is_tracked_or_named(tmp_path):
    write(tmp_path, dict.fromkeys(["a", ".tracked", ".loose", ".ci/old", ".ci/new", ".ci/sub/b", ".tool/c"], "text"))
    assert read(tmp_path)[0] == {"a"}
    git(tmp_path, "init")
    git(tmp_path, "add", ".tracked", ".ci/old")
    hidden = dict.fromkeys([".loose", ".ci/new", ".ci/sub/", ".tool/"], HIDDEN)
    assert read(tmp_path) == ({"a", ".tracked", ".ci/old"}, hidden | {".git/": "version control"})
    assert read(tmp_path / ".loose", tmp_path / ".tool")[0] == {".loose", ".tool/c"}
    assert read(tmp_path / ".ci/*")[0] == {"old", "new", "sub/b"}
    assert read(tmp_path / ".lo*")[0] == {".loose"}


def test_a_link_that_leaves_the_named_folders_is_skipped(tmp_path):
    write(tmp_path, dict.fromkeys(["in/a.md", "in/.private/b", "inside-not/c.md"], "text"))
    links = {"assets": "../inside-not", "c.md": "../inside-not/c.md", "hop": "c.md", "same": "a.md", "b": ".private/b"}
    for link, target in (links | {"shown": ".private"}).items():
        (tmp_path / "in" / link).symlink_to(target)
    names, skipped = read(tmp_path / "in")
    assert names == {"a.md", "same"}
    assert skipped.pop("shown/").startswith("link to a folder")
    assert skipped == dict.fromkeys(["assets/", "c.md", "hop"], OUTSIDE) | dict.fromkeys([".private/", "b"], HIDDEN)
    assert read(tmp_path / "in/**/*.md")[0] == {"a.md"}
    assert read(tmp_path / "in/assets")[0] == read(tmp_path / "in/c.md")[0] == {"c.md"}  # named
    assert "in/c.md" in read(tmp_path / "inside-not", tmp_path / "in")[0]


def test_kvtuis_own_history_and_caches_are_not_read(tmp_path):
    history = json.dumps({"version": 1, "prompts": ["private"]}, indent=2)
    write(tmp_path, {"a": "text", "home/history.json": history, "home/copy": history, "home/kvtui.log": "private"})
    write(tmp_path, {f"old/downloads/stdin/{'0a' * 10}/stdin": "private", "new/CACHEDIR.TAG": CACHE_TAG, "new/b": "b"})
    (tmp_path / "link").symlink_to("new/b")
    assert read(tmp_path)[0] == {"a"}
    with pytest.raises(KvtuiError, match=r"new/ \(cache folder\)"):
        load(tmp_path / "new")
