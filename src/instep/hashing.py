"""Checksums and digests of files. Where other ranks wait for this one, they hash most of the bytes."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

_BLOCK = 1 << 22
_WORTH_DIVIDING = 1 << 18
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31
"""CRC-32's, and the polynomial 1. The lowest power is in the highest bit."""


@dataclass(frozen=True)
class Piece:
    """A range of a file's bytes, for their CRC-32. Without one, the whole file, for its SHA-256."""

    path: Path
    span: range | None = None

    def hash(self) -> Any:
        with self.path.open("rb", buffering=0) as file:
            if self.span is None:
                return hashlib.file_digest(file, "sha256").digest()
            crc = 0
            file.seek(self.span.start)
            while block := file.read(min(_BLOCK, self.span.stop - file.tell())):
                crc = zlib.crc32(block, crc)
            return crc


class Team(Protocol):
    """The ranks that hash for this thread."""

    def readers(self, paths: Sequence[Path]) -> list[int]:
        """Those that see these files."""

    def hash(self, pieces: Mapping[int, Sequence[Piece]]) -> dict[Piece, Any]:
        """Have each rank hash its pieces. One that it could not read is left out."""


team: ContextVar[Team | None] = ContextVar("team", default=None)


def checksum(path: Path, size: int) -> int:
    """The CRC-32 of a file's first `size` bytes."""
    return checksums({path: size})[path]


def checksums(sizes: Mapping[Path, int]) -> dict[Path, int]:
    """`checksum` of several files. Laid end to end, they are cut into an equal stretch for each rank."""
    ranks, total = _readers(sizes), sum(sizes.values())
    pieces: dict[int, list[Piece]] = {rank: [] for rank in ranks}
    offset = 0
    for path, size in sizes.items():
        for place, rank in enumerate(ranks):
            start, stop = (total * each // len(ranks) - offset for each in (place, place + 1))
            if span := range(max(start, 0), min(stop, size)):
                pieces[rank].append(Piece(path, span))
        offset += size
    crcs = dict.fromkeys(sizes, 0)
    for piece, crc in _hashed(pieces).items():
        crcs[piece.path] = _joined(crcs[piece.path], crc, len(piece.span or ()))
    return crcs


def digests(paths: Sequence[Path]) -> dict[Path, bytes]:
    """The SHA-256 of each file. It can't be joined from pieces, so each rank takes whole files."""
    sizes = {path: path.stat().st_size for path in paths}
    pieces: dict[int, list[Piece]] = {rank: [] for rank in _readers(sizes)}
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        min(pieces.values(), key=lambda own: sum(sizes[piece.path] for piece in own)).append(Piece(path))
    return {piece.path: digest for piece, digest in _hashed(pieces).items()}


def _readers(sizes: Mapping[Path, int]) -> list[int]:
    helpers = team.get()
    return helpers.readers(list(sizes)) if helpers and sum(sizes.values()) >= _WORTH_DIVIDING else [0]


def _hashed(pieces: Mapping[int, Sequence[Piece]]) -> dict[Piece, Any]:
    """Each piece's hash, in their order. What another rank could not read is read here, which raises what is wrong."""
    helpers = team.get()
    found = helpers.hash(pieces) if helpers and len(pieces) > 1 else {}
    return {piece: found[piece] if piece in found else piece.hash() for own in pieces.values() for piece in own}


def _joined(first: int, second: int, length: int) -> int:
    """The CRC-32 of two runs of bytes from that of each: the first times x to the power of the second's bits."""
    if not first:
        return second
    power = _ONE
    for bit in f"{8 * length:b}":
        power = reduce(_times, [power, power, *[_ONE >> 1] * int(bit)])
    return _times(first, power) ^ second


def _times(one: int, other: int) -> int:
    """The product of two polynomials, modulo CRC-32's."""
    product = 0
    for degree in range(32):
        if one & (_ONE >> degree):
            product ^= other
        other = (other >> 1) ^ (_POLYNOMIAL if other & 1 else 0)
    return product
