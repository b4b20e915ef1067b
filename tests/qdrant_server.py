"""A mock of Qdrant on the loopback interface, with faults to order. test_qdrant_real.py compares it with a real one.

    with qdrant_server() as server:
        settings = Settings(url=server.url)

It scores every point in float64 and has no graph: `reach` stands in for one that finds too few.
"""

import contextlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import numpy as np

ROUTES = {
    ("GET", "/exists"): "exists",
    ("GET", ""): "info",
    ("PUT", ""): "create",
    ("PATCH", ""): "update",
    ("DELETE", ""): "delete",
    ("PUT", "/points"): "upsert",
    ("POST", "/points/count"): "count",
    ("POST", "/points/query/batch"): "query",
}


class Request(NamedTuple):
    action: str
    collection: str
    body: dict
    size: int


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: tuple = ()
    reason: str | None = None
    cut: bool = False  # the connection closes half way through the body


DROP = Reply(0, b"")  # the connection closes with no reply


def ok(result):
    return Reply(200, msgspec.json.encode({"result": result, "status": "ok", "time": 0.0}))


def error(status, text, **options):
    return Reply(status, json.dumps({"status": {"error": text}, "time": 0.0}).encode(), **options)


@dataclass
class Stored:
    config: dict
    points: dict = field(default_factory=dict)  # id -> vector, payload


class FakeQdrant:
    def __init__(self, api_key):
        self.api_key, self.url = api_key, None
        self.collections, self.requests = {}, []
        self.fault = lambda request: None  # a Reply from it is sent instead of the real one
        self.max_bytes = 32 * 2**20
        self.reach = None  # the most that a search which is not exact finds
        self.builds_graphs = True
        self._lock = threading.Lock()

    def seen(self, action):
        return [request for request in self.requests if request.action == action]

    def handle(self, method, path, key, data):
        if self.api_key is not None and key != self.api_key:
            text = b"Invalid API key or JWT" if key else b"Must provide an API key or an Authorization bearer token"
            return Reply(401, text)
        match = re.fullmatch(r"/collections/([^/]+)(.*)", urlsplit(path).path)
        if not match or (method, match[2]) not in ROUTES:
            return Reply(404, b"")
        if len(data) > self.max_bytes:
            sizes = f"({len(data)} bytes) is larger than allowed (limit: {self.max_bytes} bytes)"
            return error(400, f"JSON payload {sizes}.")
        request = Request(ROUTES[method, match[2]], match[1], msgspec.json.decode(data or b"{}"), len(data))
        self.requests.append(request)
        return self.fault(request) or self.serve(request)

    def serve(self, request):
        name = request.collection
        with self._lock:
            if request.action == "exists":
                return ok({"exists": name in self.collections})
            if request.action == "delete":
                return ok(self.collections.pop(name, None) is not None)
            if request.action == "create":
                if name in self.collections:
                    return error(409, f"Wrong input: Collection `{name}` already exists!")
                self.collections[name] = Stored(request.body)
                return ok(True)
            if name not in self.collections:
                return error(404, f"Not found: Collection `{name}` doesn't exist!")
            size = self.collections[name].config["vectors"]["size"]
            for got in {len(vector) for vector in request.body.get("batch", {}).get("vectors", ())} - {size}:
                return error(400, f"Wrong input: Vector dimension error: expected dim: {size}, got {got}")
            return ok(getattr(self, f"_{request.action}")(self.collections[name], request.body))

    def _info(self, stored, body):
        config = stored.config
        optimizer = {"default_segment_number": 0, "flush_interval_sec": 5, "indexing_threshold": 10000}
        optimizer |= config.get("optimizers_config", {})
        hnsw = {"m": 16, "ef_construct": 100, "full_scan_threshold": 10000} | config.get("hnsw_config", {})
        kib = len(stored.points) * config["vectors"]["size"] * 4 / 1024
        indexed = self.builds_graphs and 0 < optimizer["indexing_threshold"] <= kib
        layout = {name: config.get(name, 1) for name in ("shard_number", "replication_factor")}
        return {
            "status": "green",
            "optimizer_status": "ok",
            "indexed_vectors_count": len(stored.points) * indexed,
            "points_count": len(stored.points),
            "segments_count": 1,
            "payload_schema": {},
            "config": {
                "params": {"vectors": config["vectors"], **layout},
                "hnsw_config": hnsw,
                "optimizer_config": optimizer,
                "metadata": config.get("metadata"),
            },
        }

    def _update(self, stored, body):
        for part, changes in body.items():
            stored.config[part] = stored.config.get(part, {}) | changes
        return True

    def _upsert(self, stored, body):
        batch = body["batch"]
        rows = zip(np.array(batch["vectors"], np.float32), batch["payloads"], strict=True)
        stored.points.update(zip(batch["ids"], rows, strict=True))
        return {"operation_id": 0, "status": "completed"}

    def _count(self, stored, body):
        ids = set(stored.points)
        for condition in body.get("filter", {}).get("must", []):
            ids &= set(condition["has_id"])
        return {"count": len(ids)}

    def _query(self, stored, body):
        ids, results = list(stored.points), []
        vectors = np.array([vector for vector, _ in stored.points.values()], np.float64)
        for search in body["searches"]:
            query = search["query"]["nearest"] if isinstance(search["query"], dict) else search["query"]
            scores = vectors.reshape(-1, len(query)) @ np.array(query)
            best = np.argsort(-scores)[: search.get("limit", 10)]
            best = best if search.get("params", {}).get("exact") else best[: self.reach]
            points = [{"id": ids[row], "version": 0, "score": float(scores[row])} for row in best.tolist()]
            if search.get("with_payload"):
                points = [point | {"payload": stored.points[point["id"]][1]} for point in points]
            results.append({"points": points})
        return results


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.qdrant.handle(self.command, self.path, self.headers.get("api-key"), data)
        self.close_connection = reply.cut or reply is DROP
        if reply is DROP:
            return
        with contextlib.suppress(ConnectionError):  # the client may have given up
            self.send_response(reply.status, reply.reason)
            for header in (("Content-Type", "application/json"), ("Content-Length", len(reply.body)), *reply.headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = respond

    def log_message(self, *arguments):
        pass


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def process_request(self, request, address):
        self.connections.append(request)
        super().process_request(request, address)


@contextlib.contextmanager
def qdrant_server(api_key=None):
    with _Listener(("127.0.0.1", 0), _Handler) as listener:
        listener.qdrant, listener.connections = FakeQdrant(api_key), []
        listener.qdrant.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield listener.qdrant
        finally:
            listener.shutdown()
            for connection in listener.connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
