"""Real Qdrant nodes on the loopback interface, started from the binary that KVTUI_TEST_QDRANT names."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest

BINARY, KEY = os.environ.get("KVTUI_TEST_QDRANT"), "sesame-7391"
needs_binary = pytest.mark.skipif(not BINARY, reason="needs a Qdrant binary, named by KVTUI_TEST_QDRANT")


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.HTTPError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError(f"Qdrant did not get there in {seconds} s.")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Node:
    def __init__(self, folder, clustered, first):
        http, grpc, p2p = _free_ports(3)
        self.url, self.peer_url, self._folder = f"http://127.0.0.1:{http}", f"http://127.0.0.1:{p2p}", folder
        self._client = httpx.Client(base_url=self.url, headers={"api-key": KEY}, timeout=20)
        self._command = [Path(BINARY).resolve(), "--disable-telemetry"]
        self._command += ["--uri", self.peer_url] * clustered + (["--bootstrap", first.peer_url] if first else [])
        self._environment = {
            "QDRANT__SERVICE__HOST": "127.0.0.1",
            "QDRANT__SERVICE__HTTP_PORT": str(http),
            "QDRANT__SERVICE__GRPC_PORT": str(grpc),
            "QDRANT__SERVICE__API_KEY": KEY,
            "QDRANT__CLUSTER__ENABLED": str(clustered).lower(),
            "QDRANT__CLUSTER__P2P__PORT": str(p2p),
            "QDRANT__STORAGE__WAL__WAL_CAPACITY_MB": "1",
        }
        folder.mkdir()

    def start(self):
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, env=self._environment, stdout=log, stderr=log
            )
        wait_until(lambda: self._client.get("/readyz").is_success)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self._client.close()

    def get(self, path):
        return self._client.get(path).raise_for_status().json()["result"]


@contextlib.contextmanager
def real_nodes(count):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nodes = []
        for number in range(count):
            nodes.append(node := Node(Path(folder, str(number)), count > 1, nodes[0] if nodes else None))
            stack.callback(node.close)
            node.start()
        if count > 1:
            wait_until(lambda: all(node.get("/cluster")["raft_info"]["is_voter"] for node in nodes))
        yield nodes
