"""Digests that reveal damage. XXH3 runs as fast as memory, and is no defence against forgery."""

from pathlib import Path
from typing import Any

import xxhash

DIGEST_LENGTH = 16  # hexadecimal digits
_CHUNK_BYTES = 1 << 20


def digest_of(data: Any) -> str:
    """Returns the digest of bytes, or of any other contiguous buffer."""
    return xxhash.xxh3_64_hexdigest(data)


def file_digest(path: Path, start: bytes = b"") -> str:
    """Returns the digest of a file, as if its first bytes were `start`."""
    hashed, chunk = xxhash.xxh3_64(start), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(len(start))
        while count := file.readinto(chunk):
            hashed.update(chunk[:count])
    return hashed.hexdigest()
