"""Checking --url and --api-key without showing either: a wrong URL may hold a secret."""

from urllib.parse import urlsplit

from kvtui.errors import IndexRefused
from kvtui.messages import Settings

DEFAULT_PORT = 6333  # as in Qdrant's own clients
_EXAMPLE = f"like http://localhost:{DEFAULT_PORT}"


def server_url(settings: Settings) -> str:
    """Validate the server's settings, and return its URL with a port. The URL is safe to show."""
    if not settings.url:
        message = f"qdrant needs a server. Give its address in QDRANT_URL or with -r qdrant --url, {_EXAMPLE}."
        raise IndexRefused("no --url", message, action="edit_settings")
    text = settings.url.strip()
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
        raise IndexRefused("bad --url", f"--url is not an HTTP or HTTPS address. Write it {_EXAMPLE}.")
    key = settings.api_key.value if settings.api_key else ""
    if not (key.isascii() and key.isprintable()) or key != key.strip():
        raise IndexRefused(
            "bad --api-key",
            "The API key holds a character that cannot be sent, such as a line break or a space at its end. "
            "Check --api-key or QDRANT_API_KEY.",
        )
    place = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{DEFAULT_PORT}"
    return f"{parts.scheme}://{place}{parts.path.rstrip('/')}"
