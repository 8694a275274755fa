"""Torch's private functions for nested containers of tensors, which it calls pytrees."""

from torch.utils._pytree import (
    register_constant,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

__all__ = ["register_constant", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]
