"""The recognition of images, audio, video and documents in a row, by their names and by their bytes."""

import re
from typing import Any

from instep.data.schema.aliases import plain_name
from instep.data.schema.messages import Message

MEDIA_NAME = re.compile(
    r"((input|output|decoded|question|query)_)?(image|img|photo|picture|screenshot|audio|video)s?"
    r"(_?(\d+|urls?|uris?|paths?|files?|file_?(names?|paths?)|bytes|base64|b64|data|list))?"
    r"|media|pixel_values|inline_data|file_data"
)
"""The plain names of the columns, keys and content parts that hold media."""
ORNAMENT_NAME = re.compile("avatar|favicon")
"""In the names of pictures that a chat's page showed, and its model never saw."""
IMAGE_FILE = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|p[bgp]m)\s*$", re.IGNORECASE)
"""The end of the name of an image's file."""

_DOCUMENT_PARTS = {"document", "document_url", "file", "input_file"}
_DOCUMENT_KEYS = {"source", "file", "file_id", "file_url", "file_data", "document_url"}
_PAYLOAD_KEYS = {"type", "source", "url", "path", "data", "base64", "mime_type", "media_type", "file_id", "detail"}
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"%PDF")
_DATA_URL = r"data:(image/|audio/|video/|application/pdf)[\w.+;=-]{0,80};base64,"
# The signatures again, as base64 spells them.
_BASE64 = r"(iVBORw0KGgo|/9j/[4-9]|R0lGOD[dl]|UklGR[\w+/]{20}|JVBERi0)"
_ENCODED = re.compile(f"{_DATA_URL}|{_BASE64}")
_IN_TURN = re.compile(rf"(\A\s*|\]\(){_DATA_URL}")
# What ends in an ellipsis stands for media that was taken out, and is text.
_IN_RESULT = re.compile(rf"""({_DATA_URL}|(\A|["']){_BASE64})[\w+/]*+(?!\.\.\.)|"b'\\\\x(89PNG|ff\\\\xd8)""")


def is_media_type(kind: str) -> bool:
    """Whether this is the type of a content part that holds media."""
    return kind in _DOCUMENT_PARTS or bool(MEDIA_NAME.fullmatch(kind))


def is_media_part(value: dict[Any, Any]) -> bool:
    """Whether an item of a tool's result is a media part, and not a record about one, as in a listing of files."""
    kind, keys = plain_name(str(value.get("type"))), set(map(plain_name, value))
    if kind in _DOCUMENT_PARTS:
        return bool(keys & _DOCUMENT_KEYS) and not keys - _DOCUMENT_KEYS - {"type", "filename", "cache_control"}
    return is_media_type(kind) and all(map(MEDIA_NAME.fullmatch, keys - _PAYLOAD_KEYS - {"cache_control"}))


def holds_media(value: Any) -> bool:
    """Whether a value is media whatever its name: bytes, base64 or a data URL, also as `datasets` wraps them."""
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("data") or value.get("url")
    if isinstance(value, str):
        return bool(_ENCODED.match(value))
    return isinstance(value, bytes) and value.startswith(_SIGNATURES)


def embeds_media(message: Message) -> bool:
    """Whether a message's text is encoded media, or shows it. Code that merely quotes a data URL is text."""
    if message["role"] == "tool":
        return bool(_IN_RESULT.search(message["content"]))
    return ";base64," in message["content"] and bool(_IN_TURN.search(message["content"]))
