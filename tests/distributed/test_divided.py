"""Hashing that the waiting ranks do for one that leads."""

import hashlib
import random
import zlib
from unittest import mock

import pytest

from instep import hashing
from instep.distributed.divided import hashing_for_each_host, hashing_for_rank_zero, map_divided
from instep.errors import InputError
from tests.distributed.worlds import caught

SIZES = {"a": 300_001, "empty": 0, "b": 5, "c": 200_000}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "0").mkdir()
    for name, size in SIZES.items():
        (tmp_path / "0" / name).write_bytes(random.Random(size).randbytes(size))
    return tmp_path


def noting_pieces(pieces):
    original = hashing.Piece.hash
    return mock.patch.object(hashing.Piece, "hash", lambda piece: (original(piece), pieces.append(piece))[0])


@pytest.mark.parametrize("mounted", [True, False])
def test_checksums_are_joined_from_equal_pieces_under_each_ranks_own_path(ranks, folder, mounted):
    def work(world):
        own, pieces = folder / str(world.rank), []
        sizes = {own / name: size for name, size in SIZES.items()}
        with noting_pieces(pieces):
            found = hashing_for_rank_zero(world, own, lambda: list(hashing.checksums(sizes).values()))
        return found, sum(len(piece.span) for piece in pieces)

    for rank in (1, 2)[: 1 + mounted]:
        (folder / str(rank)).symlink_to("0")
    found, counts = zip(*ranks(3).run(work), strict=True)
    assert found == ([zlib.crc32((folder / "0" / name).read_bytes()) for name in SIZES],) * 3
    third = sum(SIZES.values()) / 3
    assert counts == pytest.approx((third,) * 3 if mounted else (2 * third, third, 0), abs=2)


def test_each_host_hashes_its_own_files_with_its_own_ranks(ranks, folder):
    def work(world):
        host, pieces = world.rank // 2, []
        paths = [folder / str(host) / name for name in SIZES]
        with (
            mock.patch.multiple(world, local_rank=world.rank % 2, local_size=2),
            mock.patch("socket.gethostname", lambda: f"host-{host}"),
            noting_pieces(pieces),
        ):
            found = hashing_for_each_host(world, lambda: hashing.digests(paths))
        assert pieces and {piece.path for piece in pieces} < set(paths)
        return found[2 * host] == {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}

    (folder / "1").mkdir()
    for name, size in SIZES.items():
        (folder / "1" / name).write_bytes(bytes(size))
    assert all(ranks(4).run(work))


def test_each_item_is_mapped_by_one_rank_and_an_error_reaches_all(ranks):
    def refuse(item):
        if item == 4:
            raise InputError("Not 4.")

    def work(world):
        found = map_divided(world, lambda item: (item, world.rank), range(5))
        return found, map_divided(world, refuse, []), str(caught(map_divided, world, refuse, range(5)))

    assert ranks(3).run(work) == [([(0, 0), (1, 1), (2, 2), (3, 0), (4, 1)], [], "Not 4.")] * 3
