"""The names of the ways to choose codes."""

METHODS = "nearest", "search"


def as_method(name: str) -> str:
    method = str(name).strip().lower()
    if method not in METHODS:
        raise ValueError(f"unknown method {name!r}; choose {' or '.join(METHODS)}")
    return method
