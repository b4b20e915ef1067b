"""Checking --url and --api-key without showing either: a wrong URL may hold a secret."""

from urllib.parse import urlsplit

from kvtui.errors import IndexRefused
from kvtui.messages import Settings

DEFAULT_PORT = 6333  # as in Qdrant's own clients
_EXAMPLE = f"like http://localhost:{DEFAULT_PORT}"


def server_url(settings: Settings) -> str:
    """Validate the server's settings, and return its nodes as one text that is safe to show."""
    return ",".join(server_nodes(settings))


def server_nodes(settings: Settings) -> tuple[str, ...]:
    """Validate the server's settings, and return the URL of each node, with a port."""
    if not settings.url:
        message = f"qdrant needs a server. Give its address in QDRANT_URL or with -r qdrant --url, {_EXAMPLE}."
        raise IndexRefused("no --url", message, action="edit_settings")
    nodes = tuple(dict.fromkeys(_node_url(text.strip()) for text in settings.url.split(",")))
    key = settings.api_key.value if settings.api_key else ""
    if not (key.isascii() and key.isprintable()) or key != key.strip():
        raise IndexRefused(
            "bad --api-key",
            "The API key holds a character that cannot be sent, such as a line break or a space at its end. "
            "Check --api-key or QDRANT_API_KEY.",
        )
    return nodes


def _node_url(text: str) -> str:
    if any(character in text for character in "@?#"):
        raise IndexRefused(
            "bad --url",
            "The server's address holds a user, a password or a query, which would show in messages. "
            "Take that out of --url, and give the key with --api-key or QDRANT_API_KEY.",
        )
    try:
        parts = urlsplit(text)
        port, host = parts.port, (parts.hostname or "").encode("idna")
    except ValueError:
        port, host = None, b""
    if not host or port == 0 or parts.scheme not in ("http", "https") or not text.isprintable() or " " in text:
        message = f"--url is not an HTTP or HTTPS address. Write it {_EXAMPLE}, with commas between a cluster's nodes."
        raise IndexRefused("bad --url", message)
    place = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{DEFAULT_PORT}"
    return f"{parts.scheme}://{place}{parts.path.rstrip('/')}"
