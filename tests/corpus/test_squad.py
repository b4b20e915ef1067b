import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from kvtui.corpus import squad
from kvtui.corpus.datasets import load_corpus
from kvtui.corpus.text import Question
from kvtui.errors import KvtuiError
from tests.documents import text_of

XQUAD = Path(__file__).parents[3] / "shared/data/xquad/xquad.en.json"
ASKED = [
    {"question": "Who rows?", "answers": [{"text": "Ann"}, {"text": "Ann"}]},
    {"question": "Who swims?", "answers": [], "is_impossible": True},
]
ARTICLE = {"title": "Boats", "paragraphs": [{"context": "A\nlake.", "qas": []}, {"context": "Ann rows.", "qas": ASKED}]}
SAMPLE = json.dumps({"data": [ARTICLE, ARTICLE]}).encode()


def load(dataset, downloads):
    return load_corpus(str(dataset), 100, len, downloads)


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        body, missing, status, requests = SAMPLE, 0, 200, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(self.status)
            self.send_header("Content-Length", str(len(self.body) + self.missing))
            self.end_headers()
            self.wfile.write(self.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(squad, "URL", f"http://127.0.0.1:{http.server_port}/dev.json")
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield Handler
        http.shutdown()


def test_a_squad_file_gives_articles_and_answerable_questions(tmp_path):
    (tmp_path / "set.json").write_bytes(SAMPLE)
    corpus = load(tmp_path / "set.json", tmp_path)
    assert [text_of(document) for document in corpus.documents] == ["A lake.\nAnn rows.\n"] * 2
    assert corpus.questions == [Question("Who rows?", ("Ann",), name, 2, "squad") for name in ("Boats", "Boats (2)")]


@pytest.mark.parametrize("text", ['{"data": [1], "paragraphs": 2, "qas": 3}', "[1, 2]", SAMPLE[:-5].decode()])
def test_other_json_stays_plain_text(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    corpus = load(tmp_path / "other.json", tmp_path)
    assert (text_of(corpus.documents[0]), corpus.questions) == (text, [])


@pytest.mark.skipif(not XQUAD.exists(), reason="XQuAD is not in ../shared/data/xquad")
def test_every_xquad_answer_is_on_its_line(tmp_path):
    corpus = load(XQUAD, tmp_path)
    lines = {document.name: text_of(document).split("\n") for document in corpus.documents}
    assert len(corpus.questions) == 1190
    assert all(q.answers[0] in lines[q.document][q.line - 1] for q in corpus.questions)


def test_squad_is_downloaded_once(tmp_path, server):
    first, second = load("squad", tmp_path / "new"), load("squad", tmp_path / "new")
    assert (first.name, first.questions, server.requests) == ("squad", second.questions, 1)
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir() if path.name != ".gitignore"] == [SAMPLE]


@pytest.mark.parametrize(("fault", "value"), [("missing", 10), ("status", 404), ("body", b"<html>Sign in</html>")])
def test_a_failed_download_leaves_nothing(tmp_path, server, fault, value):
    setattr(server, fault, value)
    with pytest.raises(KvtuiError, match="Check the network"):
        load("squad", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_silent_server_times_out(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(squad, "URL", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        monkeypatch.setattr(squad, "TIMEOUT_S", 0.05)
        with pytest.raises(KvtuiError, match="timed out"):
            load("squad", tmp_path)


def test_a_damaged_copy_says_to_delete_it(tmp_path, server):
    (tmp_path / squad.FILE).write_bytes(SAMPLE[:20])
    with pytest.raises(KvtuiError, match="Delete it"):
        load("squad", tmp_path)
