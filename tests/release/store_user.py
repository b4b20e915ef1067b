"""What a user does with stored caches, prompts and conversations: `make_store.py` with a release, the tests today.

It keeps to the command line, HTTP and the terminal.
"""

import http.client
import json
import math
import os
import re
import shutil
import signal
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from tests.release.user import PATIENCE_S, _run

# A conversation names its cache by the whole path, and a cache's name hashes the path of a local model. So these files
# are unpacked where they were made, and nothing in them has to be edited.
FOLDER = Path("/tmp/kvtui-release-store")
ENTER = "\r"


@contextmanager
def own_folder():
    """Another run of the tests on this machine waits its turn."""
    with FileLock(FOLDER.with_suffix(".lock"), mode=0o666):
        shutil.rmtree(FOLDER, ignore_errors=True)  # a killed run leaves it
        FOLDER.mkdir(0o700)
        try:
            yield
        finally:
            shutil.rmtree(FOLDER)


def restore(user, archive):
    """Put the user in a fresh copy of what the release left, with its files' times and hard links."""
    user.folder = FOLDER / archive.name.removesuffix(".tar.xz")
    shutil.rmtree(user.folder, ignore_errors=True)
    with tarfile.open(archive) as packed:
        packed.extractall(user.folder, filter="data")


def recorded(user, command, stdin=""):
    """A command's JSON lines, and the turns of its recording."""
    lines = user.run(f"{command} --json --record probe.kvrec", stdin).json_lines()
    turns = user.exported("probe.kvrec")["turns"]
    (user.folder / "probe.kvrec").unlink()
    return lines, turns


def answer_of(turn):
    return {"text": turn["answer"], "probabilities": [token["probability"] for token in turn["tokens"]]}


def kl_from_full(user, flags, retriever):
    [line] = user.run(f"kvtui eval {flags} -r {retriever} -n 16 -g 16 --tokens 32 --json").json_lines()
    assert line["ran_as"] == retriever
    return line["kl"]["mean"]


def go_on(user, question):
    """The last conversation's turns and one more, which is not saved."""
    [line], turns = recorded(user, f"kvtui ask {question} --continue --no-history -r full -g 6")
    return line["prefilled_tokens"], turns


def flip_branch(user, question):
    """In the app, go to the last conversation's other branch, which has this question."""

    def in_view():
        return [turn["prompt"] for turn in (user.exported("flip.kvrec") or {"turns": []})["turns"]]

    with user.terminal("-m kvtui -r full --record flip.kvrec") as app:
        app.until(in_view)
        assert question not in in_view()
        app.press("/branch" + ENTER)
        app.until(lambda: question in in_view())


def serve(flags, requests):
    """In kvtui's process: the replies of a server that is started for these requests, and ended by SIGTERM."""
    ended = threading.Event()

    def send(port, method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def ready_port():
        while not ended.is_set():
            said = sys.stderr.buffer.getvalue() if hasattr(sys.stderr.buffer, "getvalue") else b""
            if (found := re.search(rb"http://127\.0\.0\.1:(\d+)", said)) and (
                send(int(found[1]), "GET", "/health")[0] == 200
            ):
                return int(found[1])
            time.sleep(0.05)
        return None

    def client():
        try:
            port = ready_port()
            return [json.loads(send(port, "POST", "/v1/chat/completions", json.dumps(each))[1]) for each in requests]
        finally:
            if not ended.is_set():
                os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(client)
        try:
            outcome = _run(["kvtui", "serve", "--port", "0", *flags.split()], "")
        finally:
            ended.set()
        outcome.output()
        replies = replies.result()
    assert [reply for reply in replies if "error" in reply] == []
    return replies


def request(messages, retriever, tokens=6):
    options = {"max_tokens": tokens, "logprobs": True, "top_logprobs": 20, "kvtui": {"retriever": retriever}}
    return {"model": "kvtui", "messages": messages, **options}


def steps_of(reply):
    return reply["choices"][0]["logprobs"]["content"]


def served_answer(reply):
    return {
        "text": reply["choices"][0]["message"]["content"],
        "probabilities": [math.exp(step["logprob"]) for step in steps_of(reply)],
    }


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def served_kl(references, candidates):
    """The mean KL of the steps up to where two answers part. Tokens that either does not list count as one."""
    found = []
    for reference, candidate in zip(references, candidates, strict=True):
        for steps in zip(steps_of(reference), steps_of(candidate), strict=True):
            p, q = ({each["token"]: math.exp(each["logprob"]) for each in step["top_logprobs"]} for step in steps)
            pairs = [(p[token], q[token]) for token in p.keys() & q.keys()]
            pairs.append(tuple(max(1 - sum(pair[side] for pair in pairs), 1e-6) for side in (0, 1)))
            found.append(sum(a * math.log(a / b) for a, b in pairs))
            if steps[0]["token"] != steps[1]["token"]:
                break
    return sum(found) / len(found)
