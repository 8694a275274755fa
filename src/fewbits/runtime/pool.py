"""The cache memory that the models of one server share."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from fewbits.runtime.pages import Usage


@dataclass(eq=False)
class Pool:
    """Its stores evict one another's prefixes, and its schedulers preempt one another's requests.

    So all of them must run on one thread.
    """

    usage: Usage = field(default_factory=Usage)
    stores: WeakSet[Any] = field(default_factory=WeakSet)
    schedulers: WeakSet[Any] = field(default_factory=WeakSet)
    is_full: bool = False  # whether memory has run out since a reply last ended
