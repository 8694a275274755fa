"""Calls llguidance's compiler, which recurses without a limit, and words its errors."""

import re
import threading
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from llguidance import LLParserLimits

from fewbits.errors import InputError
from fewbits.runtime.worker import Worker

_T = TypeVar("_T")
LIMITS = LLParserLimits(verbose_errors=False)  # A verbose error would quote the reply.
# A chain of rules or of references would overflow a usual stack, and that ends the process. This
# holds the longest that the limits on a schema and a grammar allow. Only what is used is resident.
_STACK_BYTES = 255 << 20
_STARTING = threading.Lock()


class SchemaError(InputError):
    """A schema, a regular expression or a grammar cannot be enforced."""


def refusal(what: str, reason: str) -> SchemaError:
    """Shortens a message of llguidance's, which goes on to quote the whole grammar."""
    reason = re.split(r"\n +\d+ \| |<non-verbose", reason)[0]
    reason = " ".join(reason.rpartition("failed to compile JSON schema: ")[2].split())
    reason = reason if len(reason) < 300 else f"{reason[:150]} ... {reason[-150:]}"
    return SchemaError(f"{what} cannot be enforced: {reason}")


def on_deep_stack(work: Callable[[], _T]) -> _T:
    with _STARTING:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            worker = Worker("fewbits grammar")
        finally:
            threading.stack_size(usual)
    with closing(worker):
        return worker.submit(work).result()
