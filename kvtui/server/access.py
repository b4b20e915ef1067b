"""Who can reach the server: the address that it listens on, and the checks of each request's headers."""

import errno
import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from kvtui.errors import KvtuiError, UsageError
from kvtui.messages import Secret
from kvtui.server.protocol import ApiError


def _is_loopback(host: str) -> bool:
    try:
        return host.lower().removesuffix(".") == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int = 8000
    key: Secret | None = None
    origins: tuple[str, ...] = ()  # of the web pages and desktop apps that may call it

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise UsageError(f"--port is {self.port}. Give a number up to 65535, or 0 for any free port.")
        if not self.host:
            raise UsageError("--host is empty. Give an address, or leave it out.")
        if self.key and not re.fullmatch(r"[!-~]+", self.key.value):
            raise UsageError("--serve-key must fit in a header. Use ASCII letters, digits and signs, with no spaces.")
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]*", origin, re.ASCII):
                raise UsageError(
                    f"--allow-origin is {origin!r}. Give one origin as the client sends it, with no path or wildcard, "
                    "such as http://localhost:3000 or app://obsidian.md."
                )
        if not self.key and not _is_loopback(self.host):
            raise UsageError(
                f"Other machines could reach {self.host}, so it needs a key. Set KVTUI_SERVE_KEY or give --serve-key, "
                "or leave --host out."
            )

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family)
        except (OSError, TypeError) as error:  # TypeError is for an invalid host name
            number = getattr(error, "errno", None) or 0
            flag = "--port" if number in (errno.EADDRINUSE, errno.EACCES) else "--host"
            reason = os.strerror(number) if number > 0 else "there is no such address"
            raise KvtuiError(
                f"Cannot listen on {self.host} port {self.port}: {reason}. Give another {flag}."
            ) from error
        # asyncio sets this only on sockets that name their protocol, and without it a token can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A large send buffer would hide for thousands of tokens that a client has stopped reading.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        return listener

    def check_source(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "")
        name = re.fullmatch(r"\[(.+)\](?::\d+)?|([^:]+)(?::\d+)?", host)
        # Check Host against DNS rebinding. A server on another address can have many names, and its key protects it.
        is_local = bool(name and _is_loopback(name[1] or name[2]))
        if _is_loopback(self.host) and not is_local:
            raise ApiError(403, "The Host header does not name this machine. Use localhost.", "host_not_allowed")
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and not (is_local and origin == f"http://{host}"):
            message = (
                f"Requests from the origin {origin[:100]!r} are refused. If you trust it, give it to --allow-origin."
            )
            raise ApiError(403, message, "origin_not_allowed")

    def check_key(self, headers: Mapping[str, str]) -> None:
        if not self.key:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        key, *digests = (hashlib.sha256(each.encode()).digest() for each in (self.key.value, *given))
        if not any(hmac.compare_digest(key, each) for each in digests):  # digests hide the key's length too
            raise ApiError(401, "The API key is missing or wrong. Give the server's --serve-key.", "invalid_api_key")
