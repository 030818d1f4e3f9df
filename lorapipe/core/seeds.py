"""Seeds that depend on what is being drawn, never on which rank draws it or when."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
