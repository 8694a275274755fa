"""A tree of cached prefixes, with a node for each page of tokens."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fewbits.runtime.pages import PAGE, Block


@dataclass(eq=False)
class Node:
    """A page of tokens, or fewer at the end of a branch. A root's key is a scope instead."""

    key: Any
    siblings: dict[Any, "Node"]
    pages: list[Block | None]  # one of each kind, unless it has left a sliding window
    children: dict[Any, "Node"] = field(default_factory=dict)
    users: int = 0


class PrefixTree:
    def __init__(self, kinds: int) -> None:
        self._kinds, self._roots = kinds, dict[Any, Node]()
        self.used: set[Node] = set()
        # The least recently used come first, and so a node always comes before its parent.
        self._unused: OrderedDict[Node, None] = OrderedDict()

    def root(self, scope: Hashable) -> Node:
        return self._roots.get(scope) or self._add(self._roots, scope)

    def child(self, parent: Node, tokens: tuple[int, ...]) -> Node:
        """Returns the node of these tokens. A new one replaces any that holds only their start."""
        if found := parent.children.get(tokens):
            return found
        for key in [key for key in parent.children if tokens[: len(key)] == key]:
            self._remove(parent.children[key])
        return self._add(parent.children, tokens)

    def match(self, root: Node, tokens: list[int]) -> tuple[list[Node], int]:
        """Returns the nodes of the longest known start of the tokens, and its length."""
        nodes, parent = list[Node](), root
        while True:
            length = PAGE * len(nodes)
            key = tuple(tokens[length : length + PAGE])
            if len(key) < PAGE or key not in parent.children:
                break
            nodes.append(parent := parent.children[key])
        counts = {node: common_length(node.key, key) for node in parent.children.values()}
        if count := max(counts.values(), default=0):
            nodes.append(max(counts, key=counts.__getitem__))
        return nodes, length + count

    def use(self, node: Node) -> Node:
        node.users += 1
        self._unused.pop(node, None)
        self.used.add(node)
        return node

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self.used.remove(node)
                self._unused[node] = None

    def evict(self) -> bool:
        """Drops the least recently used node, and tells whether there was one."""
        if node := next(iter(self._unused), None):
            self._remove(node)
        return node is not None

    def keep_branches(self, most: int) -> None:
        while sum(not node.children for node in self._unused) > most:
            self.evict()

    def _add(self, siblings: dict[Any, Node], key: Any) -> Node:
        node = siblings[key] = Node(key, siblings, [None] * self._kinds)
        self._unused[node] = None
        return node

    def _remove(self, node: Node) -> None:
        del node.siblings[node.key], self._unused[node]
        node.pages = []


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
