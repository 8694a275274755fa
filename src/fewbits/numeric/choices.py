"""The names of the ways to choose codes."""

from fewbits.errors import InputError

METHODS = "nearest", "search", "gptq"


def as_method(name: str) -> str:
    method = str(name).strip().lower()
    if method not in METHODS:
        raise InputError(
            f"unknown method {name!r}; choose {', '.join(METHODS[:-1])} or {METHODS[-1]}"
        )
    return method
