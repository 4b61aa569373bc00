"""Seeds for each random stream, derived from the run's seed and the stream's purpose, so no RNG state is saved."""

import hashlib


def derive_seed(seed: int, *purpose: object) -> int:
    """A 63-bit seed that is the same on every machine and unrelated to that of any other purpose."""
    digest = hashlib.blake2b(" ".join(map(str, (seed, *purpose))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
