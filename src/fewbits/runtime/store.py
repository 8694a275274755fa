"""Gives sequences memory as their tokens come, and shares that of a common prefix."""

import math
from collections.abc import Collection

from fewbits.runtime.pages import MOST_GUESSES, PAGE, Block, CachedSequence, PageKind, PageTable
from fewbits.runtime.pool import Pool
from fewbits.runtime.prefixes import Node, PrefixTree
from fewbits.runtime.runner import Runner
from fewbits.runtime.snapshots import Snapshot, Snapshots

MOST_ROWS = 512  # of prompts in one pass, which bounds its memory
_MOST_BRANCHES = 32  # of finished sequences. More would only fill a large machine's memory.
# Pages that have left a sliding window stay cached only this near to the end of their prompt, since
# that is where the next prompt is likely to differ.
_BRANCHING_TOKENS = 1024
WORTH_SHARING = 32  # tokens. A shorter prefix is not worth a wait, or a copy of a state.
_BETWEEN_SNAPSHOTS = 1024  # tokens, at the ends of a prompt's later messages


class Store:
    """Its pool holds at most `limit` bytes. With `shares`, it keeps prefixes that fit."""

    def __init__(
        self,
        runner: Runner,
        limit: float = math.inf,
        shares: bool = False,
        pool: Pool | None = None,
    ) -> None:
        self.pool = pool or Pool()
        self.pool.stores.add(self)
        self.limit, self.usage, self.places = limit, self.pool.usage, runner.places
        self._runner, self._kinds = runner, runner.page_kinds
        self.shares, self._alignment = shares and bool(runner.alignment), runner.alignment or 1
        self._tree, self._snapshots = PrefixTree(len(self._kinds)), Snapshots(limit / 2)

    def bytes_for(self, tokens: int) -> int:
        """Returns the most bytes that a sequence of this length holds at any time."""

        def pages(kind: PageKind) -> int:
            sliding = (kind.window + MOST_ROWS) // PAGE + 3 if kind.window else math.inf
            return int(min(sliding, -(-tokens // PAGE)))

        # The size of one of transformers' caches is known only once it has been filled.
        state = self._runner.state_bytes
        return state + sum(kind.nbytes * pages(kind) for kind in self._kinds) or tokens

    def open(self, sequence: CachedSequence, most: int, ends: Collection[int] = ()) -> None:
        """Starts a sequence with its longest cached prefix of up to `most` tokens.

        ends: the tokens that end a message, after which another prompt may differ.
        """
        nodes, known, state = list[Node](), 0, self._runner.new_state()
        if self.shares:
            root = self._tree.root(self._scope(sequence))
            nodes, known = self._tree.match(root, sequence.tokens[:most])
        length = self._resumable(nodes, 0, known) if state is None else 0
        if state and known:
            usable = {
                each: self._resumable(nodes, each.state.handle.earliest, common)
                for each, common in self._snapshots.matches(root.key, sequence.tokens[:known])
            }
            if length := max(usable.values(), default=0):
                self._snapshots.use(best := max(usable, key=usable.__getitem__))
                state = best.state.handle.copy()
                state.truncate(length)
        nodes = nodes[: -(-length // PAGE)]
        if self.shares:
            sequence.path = [*map(self._tree.use, [root, *nodes[: length // PAGE]])]
        sequence.computed, sequence.shares_last_page = length, length % PAGE > 0
        sequence.tables, sequence.last_snapshot = [], length
        for index, kind in enumerate(self._kinds):
            first = kind.first_needed(length)
            pages = (node.pages[index] for node in nodes[first:])
            sequence.tables.append(PageTable(first, [*filter(None, pages)]))
        sequence.state = None if state is None else Block(self.usage, state.nbytes, state)
        if state and self.shares:
            self._mark_branches(sequence, known, ends)

    def _scope(self, sequence: CachedSequence) -> object:
        return sequence.scope, self._runner.variant(sequence.prompt_length)

    def _resumable(self, nodes: list[Node], least: int, length: int) -> int:
        """Returns the longest length from `least` to `length` whose pages are all there, or 0."""
        while length >= max(1, least):
            held = nodes[: -(-length // PAGE)]
            firsts = (kind.first_needed(length) for kind in self._kinds)
            if length % self._alignment == 0 and all(
                node.pages[i] for i, first in enumerate(firsts) for node in held[first:]
            ):
                return length
            length = (length - 1) // PAGE * PAGE
        return 0

    def _mark_branches(self, sequence: CachedSequence, known: int, ends: Collection[int]) -> None:
        """Marks where later prompts are likely to part from this one."""
        self.mark(sequence, sequence.prompt_length - 1)
        if known >= sequence.computed + WORTH_SHARING:  # An earlier prompt parted there.
            self.mark(sequence, known)
        least = sequence.computed + _BETWEEN_SNAPSHOTS if sequence.computed else WORTH_SHARING
        earlier = sequence.tokens[: sequence.prompt_length - WORTH_SHARING]
        for length, token in enumerate(earlier, 1):
            if length >= least and token in ends:
                least = self.mark(sequence, length) + _BETWEEN_SNAPSHOTS

    def mark(self, sequence: CachedSequence, length: int) -> int:
        """Lets other prompts resume at `length`. Returns how far this one must get before that."""
        length -= length % self._alignment
        if self._alignment == 1 and length >= sequence.prompt_length - MOST_GUESSES:
            length = sequence.prompt_length
        sequence.marks.add(length)
        return length

    def revocable(self, sequence: CachedSequence, length: int) -> int:
        """Returns how many of a prompt's tokens before `length` should stay out of its state.

        A snapshot at its end then serves a prompt that differs in those. That is the usual case,
        since templates open a reply in one way, and show it in the history in another.
        """
        is_near = self.shares and self._alignment == 1 and length <= sequence.prompt_length
        return is_near * max(0, length + MOST_GUESSES - sequence.prompt_length)

    def reserve(self, sequence: CachedSequence, tokens: int) -> bool:
        """Makes room for more tokens, by evicting prefixes if need be. Tells whether it could."""
        end, missing = -(-(sequence.computed + tokens) // PAGE), list[tuple[PageKind, PageTable]]()
        for kind, table in zip(self._kinds, sequence.tables, strict=True):
            first = max(table.first or 0, kind.first_needed(sequence.computed))
            del table.pages[: first - (table.first or 0)]
            table.first = first
            missing += [(kind, table)] * (end - first - len(table.pages))
        if sequence.shares_last_page:
            self._copy_last_pages(sequence)
        if not self._make_room(sum(kind.nbytes for kind, _ in missing)):
            return False
        for kind, table in missing:
            table.pages.append(self._new_page(kind))
        return True

    def _new_page(self, kind: PageKind) -> Block:
        arrays, handle = self._runner.new_page(kind)
        return Block(self.usage, kind.nbytes, handle, arrays)

    def _copy_last_pages(self, sequence: CachedSequence) -> None:
        rows, sequence.shares_last_page = sequence.computed % PAGE, False
        for kind, table in zip(self._kinds, sequence.tables, strict=True):
            shared, table.pages[-1] = table.pages[-1], self._new_page(kind)
            for ours, theirs in zip(table.pages[-1].arrays, shared.arrays, strict=True):
                ours[..., :rows, :] = theirs[..., :rows, :]

    def _lacks_pages(self, snapshot: Snapshot) -> bool:
        known = self._tree.match(self._tree.root(snapshot.scope), snapshot.tokens)[1]
        return bool(known < max(1, snapshot.state.handle.earliest))

    def evict(self) -> bool:
        """Drops a cached prefix or snapshot, and tells whether there was one."""
        snapshots = self._snapshots
        if snapshots.drop(self._lacks_pages) or self._tree.evict() or snapshots.evict():
            return True
        # The running sequences hold what they need themselves, so only the rest is freed.
        for node in self._tree.used:
            kept = zip(self._kinds, node.pages, strict=True)
            node.pages = [None if x.window else page for x, page in kept]
        return False

    def _make_room(self, nbytes: int) -> bool:
        while self.usage.nbytes + nbytes > self.limit:
            others_first = sorted(self.pool.stores, key=lambda store: store is self)
            if not any(store.evict() for store in others_first):
                return self.usage.nbytes + nbytes <= self.limit
        return True

    def commit(self, sequence: CachedSequence, length: int) -> None:
        """Notes that the tokens up to `length` are computed, and forgets any later ones."""
        is_prompt, sequence.computed = sequence.computed < sequence.prompt_length, length
        if state := sequence.state:
            state.handle.truncate(length)
            if is_prompt or length % PAGE == 0:  # Counting takes too long for every token.
                state.resize(state.handle.nbytes)
        if self.shares and is_prompt:
            self._publish(sequence)
            if state and length in sequence.marks:
                self._keep(sequence, Block(self.usage, state.nbytes, state.handle.copy()))

    def close(self, sequence: CachedSequence) -> None:
        """Takes back a sequence's memory. What it has computed stays cached."""
        if sequence.path:
            self._publish(sequence)
            if state := sequence.state:
                self._keep(sequence, state)
            self._tree.release(sequence.path)
            self._tree.keep_branches(_MOST_BRANCHES)
        sequence.tables, sequence.state, sequence.path, sequence.computed = [], None, [], 0
        sequence.marks.clear()

    def clear(self) -> None:
        while self._tree.evict() or self._snapshots.evict():
            pass

    def _publish(self, sequence: CachedSequence) -> None:
        """Adds the sequence's new pages to the tree."""
        path, end = sequence.path, sequence.computed // self._alignment * self._alignment
        for index in range(len(path) - 1, -(-end // PAGE)):
            tokens = tuple(sequence.tokens[index * PAGE : min(end, (index + 1) * PAGE)])
            node = self._tree.child(path[-1], tokens)
            for i, (kind, table) in enumerate(zip(self._kinds, sequence.tables, strict=True)):
                kept = kind.first_needed(sequence.prompt_length - _BRANCHING_TOKENS)
                if index >= max(first := table.first or 0, kept):
                    node.pages[i] = node.pages[i] or table.pages[index - first]
            if len(tokens) == PAGE:
                path.append(self._tree.use(node))

    def _keep(self, sequence: CachedSequence, state: Block) -> None:
        length = sequence.computed // self._alignment * self._alignment
        if length >= max(state.handle.earliest, sequence.last_snapshot + 1):
            saving, sequence.last_snapshot = length - sequence.last_snapshot, length
            tokens = sequence.tokens[:length]
            self._snapshots.add(Snapshot(sequence.path[0].key, tokens, state, saving))
