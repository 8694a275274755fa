"""Gives sequences memory as their tokens come, and shares that of a common prefix."""

import math

from fewbits.runtime.pages import PAGE, Block, CachedSequence, PageKind, PageTable, Usage
from fewbits.runtime.prefixes import Node, PrefixTree
from fewbits.runtime.runner import Runner

MOST_ROWS = 512  # of prompts in one pass, which bounds its memory
_MOST_BRANCHES = 32  # of finished sequences. More would only fill a large machine's memory.
# Pages that have left a sliding window stay cached only this near to the end of their prompt, since
# that is where the next prompt is likely to differ.
_BRANCHING_TOKENS = 1024


class Store:
    """Holds at most `limit` bytes. With `shares`, it keeps prefixes while there is room."""

    def __init__(self, runner: Runner, limit: float = math.inf, shares: bool = False) -> None:
        self.limit, self.usage, self.places = limit, Usage(), runner.places
        self._runner, self._kinds = runner, runner.page_kinds
        self.shares, self._alignment = shares and bool(runner.alignment), runner.alignment or 1
        self._tree = PrefixTree(len(self._kinds))

    def bytes_for(self, tokens: int) -> int:
        """Returns the most bytes of pages that a sequence of this length holds at any time."""

        def pages(kind: PageKind) -> int:
            sliding = (kind.window + MOST_ROWS) // PAGE + 3 if kind.window else math.inf
            return int(min(sliding, -(-tokens // PAGE)))

        # A runner without pages keeps a state, whose size is known only once it has run.
        return sum(kind.nbytes * pages(kind) for kind in self._kinds) or tokens

    def open(self, sequence: CachedSequence, most: int) -> None:
        """Starts a sequence with its longest cached prefix of up to `most` tokens."""
        nodes, length = list[Node](), 0
        if self.shares:
            root = self._tree.root((sequence.scope, self._runner.variant(sequence.prompt_length)))
            nodes, length = self._tree.match(root, sequence.tokens[:most])
        state = self._runner.new_state()
        while length and not self._can_resume(nodes, length, state is not None):
            length = (length - 1) // PAGE * PAGE
        nodes = nodes[: -(-length // PAGE)]
        if self.shares:
            sequence.path = [*map(self._tree.use, [root, *nodes[: length // PAGE]])]
        sequence.computed, sequence.shares_last_page = length, length % PAGE > 0
        sequence.tables = []
        for index, kind in enumerate(self._kinds):
            first = kind.first_needed(length)
            pages = (node.pages[index] for node in nodes[first:])
            sequence.tables.append(PageTable(first, [*filter(None, pages)]))
        if nodes and (kept := nodes[-1].state):
            state = kept.handle.copy()
            state.truncate(length)
        sequence.state = None if state is None else Block(self.usage, state.nbytes, state)

    def _can_resume(self, nodes: list[Node], length: int, has_state: bool) -> bool:
        nodes = nodes[: -(-length // PAGE)]
        if length % self._alignment or (has_state and not nodes[-1].state):
            return False
        firsts = (kind.first_needed(length) for kind in self._kinds)
        return all(node.pages[i] for i, first in enumerate(firsts) for node in nodes[first:])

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

    def _make_room(self, nbytes: int) -> bool:
        while self.usage.nbytes + nbytes > self.limit:
            if not self._tree.evict():
                # The running sequences hold what they need themselves, so only the rest is freed.
                for node in self._tree.used:
                    kept = zip(self._kinds, node.pages, strict=True)
                    node.pages, node.state = [None if x.window else page for x, page in kept], None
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
            if (
                state
                and length == (sequence.prompt_length - 1) // self._alignment * self._alignment
            ):
                self._keep_state(
                    sequence, Block(self.usage, state.handle.nbytes, state.handle.copy())
                )

    def close(self, sequence: CachedSequence) -> None:
        """Takes back a sequence's memory. What it has computed stays cached."""
        if sequence.path:
            self._publish(sequence)
            if sequence.state and sequence.state.handle.can_truncate:
                self._keep_state(sequence, sequence.state)
            self._tree.release(sequence.path)
            self._tree.keep_branches(_MOST_BRANCHES)
        sequence.tables, sequence.state, sequence.path, sequence.computed = [], None, [], 0

    def clear(self) -> None:
        self._tree.clear()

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

    def _keep_state(self, sequence: CachedSequence, state: Block) -> None:
        for node in sequence.path[1 if state.handle.can_truncate else -1 :]:
            node.state = state
