"""Digests that reveal damage. XXH3 runs as fast as memory, and is no defence against forgery."""

import hashlib
from pathlib import Path
from typing import Any

import xxhash

DIGEST_LENGTH = 16  # hexadecimal digits


def digest_of(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def file_digest(path: Path, start: bytes = b"") -> str:
    """Returns the digest of a file, as if its first bytes were `start`."""
    with path.open("rb", buffering=0) as file:
        file.seek(len(start))
        return hashlib.file_digest(file, lambda: xxhash.xxh3_64(start)).hexdigest()
