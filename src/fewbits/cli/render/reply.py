"""Shows a reply while it is generated."""

import os
import sys

from fewbits.cli.render.terminal import print_piece, printable
from fewbits.runtime.requests import Update

_DIM, _PLAIN = "\x1b[2m", "\x1b[22m"


class ReplyPrinter:
    """Reasoning goes to stderr, dimmed on a terminal, so that stdout holds the answer alone."""

    def __init__(self) -> None:
        self._is_reasoning = False
        self._dims = sys.stderr.isatty() and not os.environ.get("NO_COLOR")

    def __call__(self, update: Update) -> None:
        if update.reasoning:
            text, self._is_reasoning = printable(update.reasoning), True
            print(
                f"{_DIM}{text}{_PLAIN}" if self._dims else text, end="", file=sys.stderr, flush=True
            )
        if self._is_reasoning and (update.text or update.is_last):
            self._is_reasoning = False
            print("\n" * bool(update.text), file=sys.stderr, flush=True)
        print_piece(update.text)
