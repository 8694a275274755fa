"""The release's number, the version of the saved format, and the names that this format fixes."""

from fewbits.errors import InputError

RELEASE = "0.3.0"
VERSION = 3  # the newest version of the saved format
VERSION_KEY, TENSORS_KEY = "fewbits.version", "fewbits.tensors"
DIGEST_KEY = "fewbits.digest"


def require_known_version(version: object) -> None:
    """Raises if a file was saved in a format version that this release cannot read."""
    if str(version) not in map(str, range(1, VERSION + 1)):
        raise InputError(
            f"this was saved in fewbits' format version {version}, but this release reads "
            f"versions 1 to {VERSION}; upgrade fewbits"
        )


def part_name(tensor: str, part: str) -> str:
    """Returns the safetensors key of one part of a tensor, such as its codes or its scales."""
    return tensor if part == "codes" else f"{tensor}.{part}"
