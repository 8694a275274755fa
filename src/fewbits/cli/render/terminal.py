"""Writing to the terminal. Results go to stdout, and everything else goes to stderr."""

import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from fewbits.execution.run_context import RunContext

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Escapes the control characters in text that came from a user or a model."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def short_types(text: str) -> str:
    """Shortens the dtype names in a text, such as float8_e4m3fn to e4m3fn."""
    return re.sub(r"float[468]_", "", text)


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console  # This is slow to import.

    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 100
    return made


def table(*headers: str, right: tuple[int, ...] = ()) -> "Table":
    """Returns an empty table. `right` has the indices of the right-aligned columns."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, show_header=any(headers), header_style="bold")
    for index, header in enumerate(headers):
        made.add_column(header, justify="right" if index in right else "left", overflow="fold")
    return made


def complain(message: object, kind: str = "error") -> None:
    print(f"fewbits: {kind}: {' '.join(printable(message).split())}", file=sys.stderr)


def print_piece(text: str) -> None:
    """Prints the next piece of a model's reply at once."""
    print(printable(text), end="", flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def track(items: list[Any], label: str) -> Iterable[Any]:
    """Shows a progress bar, or one line at the end if the output is not a terminal."""
    from rich import progress  # This is slow to import.

    columns = (
        f"{label:<12}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console(stderr=True), redirect_stdout=False) as bar:
        yield from bar.track(items)


@contextmanager
def quiet_libraries(shows_warnings: bool = True) -> Iterator[None]:
    """Silences transformers' logging, and by default prints each warning as one line."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # The hub draws its own bars for downloads.
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        with warnings.catch_warnings():
            if shows_warnings:
                warnings.showwarning = lambda message, *_, **__: complain(message, "warning")
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def working() -> Iterator["RunContext"]:
    """Yields the run's context. Under torchrun, only the first rank shows progress and warnings."""
    from fewbits.execution.distributed import under_torchrun
    from fewbits.execution.run_context import RunContext, untracked

    with quiet_libraries(), under_torchrun() as ranks:
        if not ranks.is_first:
            warnings.simplefilter("ignore")
        yield RunContext(track if ranks.is_first else untracked, ranks)


def in_words(seconds: float) -> str:
    """Rounds a duration as coarsely as it is known."""
    minutes = seconds / 60
    if minutes < 1.5:
        return "under a minute" if minutes < 0.75 else "about a minute"
    if minutes < 90:
        return f"about {round(minutes) if minutes < 15 else 5 * round(minutes / 5)} minutes"
    return f"about {round(minutes / 60)} hours"
