"""An email as a mail program shows it: who, when and the subject, then the body."""

import email
import email.policy
from collections.abc import Iterator
from typing import Any, BinaryIO

from kvtui.corpus.decoding import decoded, encoding_of, labelled_encoding
from kvtui.corpus.formats.html import decoded_html, html_text
from kvtui.corpus.reading import Item, Omitted

_HEADERS = ("From", "To", "Cc", "Date", "Subject")


def read(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    data = file.read()
    is_unicode = str(encoding_of(data[:1024])).startswith(("utf-8-sig", "utf-16", "utf-32"))
    if is_unicode:  # an editor saved it, whatever its labels say
        data = decoded(data)[0].encode()
    items = list(_message(email.message_from_bytes(data.lstrip(), policy=email.policy.default), legacy, is_unicode))
    yield from (item for item in items if not isinstance(item, str))
    yield "\n\n".join(item for item in items if isinstance(item, str))


def read_web_archive(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    """MHT: a page with its pictures and style sheets, packed as an email is."""
    message = email.message_from_bytes(file.read().removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default)
    yield from _body(message.get_body(("html", "plain")) or message, legacy, False)


def _message(message: Any, legacy: str | None, is_unicode: bool) -> Iterator[Item]:
    # The parser takes bytes in a header for UTF-8, whatever they are.
    raw = [(name.title(), value.encode(errors="surrogateescape")) for name, value in message.raw_items()]
    lines = []
    for name, value in sorted((each for each in raw if each[0] in _HEADERS), key=lambda each: _HEADERS.index(each[0])):
        text, remarks = decoded(value, legacy or labelled_encoding(message.get_content_charset("")))
        lines.append(f"{name}: {message.policy.header_fetch_parse(name, text)}")
        yield from remarks
    yield "\n".join(lines)
    yield from _body(message, legacy, is_unicode)


def _body(part: Any, legacy: str | None, is_unicode: bool) -> Iterator[Item]:
    kind = part.get_content_type()
    if kind == "message/rfc822":
        yield from _message(part.get_payload(0), legacy, is_unicode)
    elif part.is_multipart():
        parts = part.get_payload()
        if kind == "multipart/alternative":  # the richest comes last
            parts = [each for each in parts if each.get_body(("related", "html", "plain")) is not None][-1:] or parts
        for each in parts:
            yield from _body(each, legacy, is_unicode)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        data, charset = part.get_payload(decode=True), part.get_content_charset("")
        label = labelled_encoding(charset)
        if is_unicode or charset == "us-ascii":  # which mail programs write without looking
            text, remarks = decoded(data, legacy or label)
        else:
            text, remarks = (
                decoded(data, legacy, label) if label or kind == "text/plain" else decoded_html(data, legacy)
            )
        yield from remarks
        yield html_text(text) if kind == "text/html" else text
    else:
        yield Omitted(part.get_filename() or kind, "an attachment")
