"""Gives the logits of some sequences' next tokens, from one forward pass."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from fewbits.runtime.batch import Batch, Context, Place, Places, Span
from fewbits.runtime.draft_length import PassTime
from fewbits.runtime.graph import Graph, Rotary
from fewbits.runtime.images import AXES, overlaps, positions_of
from fewbits.runtime.pages import PAGE, CachedSequence, PageKind, State
from fewbits.runtime.program import Core
from fewbits.runtime.states import GraphState
from fewbits.runtime.steps import Array, Attend, Buffer, Host, Recurrent, Step


class Chunk(NamedTuple):
    """Tokens that follow those which a sequence has computed."""

    sequence: CachedSequence
    tokens: list[int]
    logits: int  # the number of its last tokens whose logits are wanted
    is_decode: bool  # Such chunks come first in a pass.
    revocable: int = 0  # how many of the sequence's last tokens may then be taken back


class Runner:
    """What the scheduler knows of a model. The defaults suit one that keeps no pages."""

    vocabulary: int
    page_kinds: Sequence[PageKind] = ()
    places: Places = {}  # noqa: RUF012
    # A prompt is cut only at multiples of this, since torch's sums depend on their rows. None
    # takes it whole.
    alignment: int | None = 1
    # Once a sequence grows past this length, its keys are void, and it is all computed again.
    restart_length: float = math.inf
    takes_images = False
    state_bytes = 0  # what a sequence's state takes from the start
    pass_time: PassTime | None = None  # None if guesses cannot be checked

    def run(self, chunks: list[Chunk], places: Places) -> Array:
        """Returns a row of float32 logits for each token that wants one."""
        raise NotImplementedError

    def new_page(self, kind: PageKind) -> tuple[Sequence[Array], Any]:
        """Returns a page's arrays, whose last axis but one is the token, and its handle."""
        raise NotImplementedError

    def new_state(self) -> State | None:
        return None

    def variant(self, prompt_length: int) -> Hashable:
        """Returns what two prompts must have in common, beside their start, to share keys."""
        return None


class Program(Protocol):
    def run(self, arrays: Sequence[Array], batch: Batch) -> None: ...


class Device(Protocol):
    """The C++ core, or the interpreter on one of torch's devices."""

    def compile(self, steps: Iterable[Step], given: Sequence[Buffer]) -> Program: ...
    def empty(self, shape: tuple[int, ...], dtype: str | None = None) -> Array: ...
    def page(self, format: Any, codes: Array, scales: Array) -> Any: ...
    def numpy(self, values: Array) -> Array: ...


class GraphRunner(Runner):
    """Runs a graph. A row's result depends neither on the other rows nor on the chunks.

    others: more steps, whose keys the pages hold too.
    """

    def __init__(
        self, graph: Graph, device: Device, alignment: int = 1, others: Sequence[Step] = ()
    ) -> None:
        self.graph, self.device, self.vocabulary = graph, device, graph.logits.width
        self.is_on_core = isinstance(device, Core)
        self._body = device.compile(graph.body, graph.passed)
        self._head = device.compile(graph.head, [*graph.passed, graph.logits])
        steps = graph.body + graph.head
        self.page_kinds, self.places = _lay_out(graph, [*steps, *others])
        self._head_rotaries = graph.rotaries if Attend in map(type, graph.head) else {}
        self._recurrent = [step for step in steps if isinstance(step, Recurrent)]
        self.state_bytes = GraphState(self._recurrent, device.empty, None).nbytes
        # Two pages are a multiple of the 64 tokens that transformers' recurrent layers take.
        has_hosts = any(isinstance(step, Host) for step in steps)
        self.alignment = 2 * PAGE if has_hosts else alignment
        self.takes_images = not graph.new_host_state
        self.pass_time = None if graph.new_host_state else PassTime()
        self._rotaries = [*filter(None, graph.rotaries.values())]
        restarts = (x.limit for x in self._rotaries if x.long_frequencies is not None)
        self.restart_length = min(restarts, default=math.inf)

    def new_page(self, kind: PageKind) -> tuple[Sequence[Array], Any]:
        format, shape = kind.format, (kind.parts, kind.layers, kind.heads, PAGE)
        codes, scales = (self.device.empty((*shape, size), "uint8") for size in format.row_bytes)
        return (codes, scales), self.device.page(format, codes, scales)

    def new_state(self) -> State | None:
        host = self.graph.new_host_state() if self.graph.new_host_state else None
        floats = partial(self.device.empty, dtype="float32")
        return GraphState(self._recurrent, floats, host) if host or self._recurrent else None

    def variant(self, prompt_length: int) -> Hashable:
        return tuple(
            prompt_length > x.limit and (x.long_frequencies is not None or prompt_length)
            for x in self._rotaries
        )

    def run(self, chunks: list[Chunk], places: Places, first_position: int = 0) -> Array:
        empty, sizes = self.device.empty, [len(chunk.tokens) for chunk in chunks]
        rows, wanted = sum(sizes), sum(chunk.logits for chunk in chunks)
        arrays = [empty((rows, buffer.width)) for buffer in self.graph.passed]
        batch = self._batch(chunks, sizes, places, first_position, self.graph.rotaries)
        recurrences = [
            sequence.state.handle.advance(len(tokens), revocable)
            for sequence, tokens, *_, revocable in chunks
            if sequence.state
        ]
        self._body.run(arrays, batch._replace(recurrences=recurrences))
        self._see(chunks, arrays[0], batch, True)
        if not wanted:
            return np.empty((0, self.vocabulary), np.float32)
        if wanted < rows:
            ends = zip(accumulate(sizes), chunks, strict=True)
            chosen = [row for end, chunk in ends for row in range(end - chunk.logits, end)]
            arrays, chunks = [x[chosen] for x in arrays], [x for x in chunks if x.logits]
            sizes = [chunk.logits for chunk in chunks]
            batch = self._batch(chunks, sizes, places, first_position, self._head_rotaries)
        logits = empty((wanted, self.vocabulary))
        self._head.run([*arrays, logits], batch)
        if self._head_rotaries:
            self._see(chunks, arrays[0], batch, False)
        return self.device.numpy(logits)

    def _see(self, chunks: list[Chunk], hidden: Array, batch: Batch, is_whole: bool) -> None:
        """Gets the hidden states after the body, and again after any layers of the head."""

    def _batch(
        self,
        chunks: list[Chunk],
        sizes: list[int],
        places: Places,
        first: int,
        rotaries: Mapping[Hashable, Rotary | None],
    ) -> Batch:
        """Describes the last `sizes` tokens of the chunks."""
        spans, tables, lengths = list[Span](), list[Any](), list[int]()
        tokens, positions, prompt_lengths = list[int](), list[int](), list[int]()
        for (sequence, new, _, is_decode, _), size in zip(chunks, sizes, strict=True):
            spans.append(Span(size, is_decode, len(tables)))
            tables += [(x.first, [page.handle for page in x.pages]) for x in sequence.tables]
            lengths.append(length := sequence.computed + len(new))
            tokens += new[-size:]
            positions += range(first + length - size, first + length)
            prompt_lengths += [sequence.prompt_length] * size
        ids, where = np.array([tokens, positions], np.int64)
        images, on_axes, later_keys = list[tuple[slice, Array]](), where, None
        if any(chunk.sequence.images for chunk in chunks):
            ids[ids < 0] = self.graph.image_token
            images, on_axes, later_keys = _with_images(chunks, sizes, lengths)
        contexts = {
            key: Context(
                lengths,
                rotary=x and x.table(where if x.axes is None else on_axes, prompt_lengths),
                later_keys=later_keys if key in self.graph.bidirectional else None,
            )
            for key, x in rotaries.items()
        }
        run_host = partial(self._run_host, chunks, spans, where)
        return Batch(spans, tables, places, contexts, True, ids, where, run_host, (), images)

    def _run_host(
        self,
        chunks: list[Chunk],
        spans: list[Span],
        positions: Array,
        step: Host,
        x: Array,
        out: Array,
    ) -> None:
        for index, rows in pieces(spans):
            state = chunks[index].sequence.state
            out[rows] = step.module(x[rows], positions[rows], state and state.handle.host)


def _with_images(
    chunks: list[Chunk], sizes: list[int], lengths: list[int]
) -> tuple[list[tuple[slice, Array]], Array, Array]:
    """Returns the rows of images, and each row's positions and later keys."""
    images, row = [], 0
    positions, later_keys = np.empty((AXES, sum(sizes)), np.int64), np.zeros(sum(sizes), np.int64)
    for (sequence, *_), size, end in zip(chunks, sizes, lengths, strict=True):
        positions[:, row : row + size] = positions_of(sequence.images, end - size, end)
        for image, own, among in overlaps(sequence.images, end - size, end):
            images.append((rows := slice(row + among.start, row + among.stop), image.rows[:, own]))
            if image.is_bidirectional:
                later_keys[rows] = np.arange(image.end - image.start)[::-1][own]
        row += size
    return images, positions, later_keys


def pieces(spans: list[Span]) -> Iterator[tuple[int, slice]]:
    """Yields the rows that torch may take at once, each with its span, whatever the batch is."""
    first = 0
    for index, span in enumerate(spans):
        size = 1 if span.is_decode else span.tokens
        for row in range(first, first := first + span.tokens, size):
            yield index, slice(row, row + size)


def _lay_out(graph: Graph, steps: list[Step]) -> tuple[list[PageKind], Places]:
    """Puts the cache layers that are alike into one kind of page."""
    alike, places = defaultdict(list), dict[Hashable, Place]()
    for step in steps:
        if isinstance(step, Attend) and step.keys is not None:
            _, heads, dims = step.heads
            format = graph.formats.get((step.layer, dims)) or graph.formats[dims]
            alike[step.window, heads, 1 + bool(step.values), format].append(step.layer)
    kinds = list[PageKind]()
    for (window, heads, parts, format), layers in alike.items():
        places |= {layer: (len(kinds), slot) for slot, layer in enumerate(layers)}
        nbytes = parts * len(layers) * heads * PAGE * sum(format.row_bytes)
        kinds.append(PageKind(window, len(layers), heads, nbytes, parts, format))
    return kinds, places
