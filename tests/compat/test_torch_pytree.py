"""Each test names something in torch.utils._pytree that fewbits relies on."""

from dataclasses import dataclass

import torch

from fewbits.compat import torch_pytree as pytree

NESTED = {"a": (1, ["x"]), "b": 2}


def test_tree_leaves():
    assert pytree.tree_leaves(NESTED) == [1, "x", 2]


def test_tree_flatten_and_tree_unflatten():
    leaves, structure = pytree.tree_flatten(NESTED)
    assert pytree.tree_unflatten(leaves[::-1], structure) == {"a": (2, ["x"]), "b": 1}


def test_tree_map_only():
    assert pytree.tree_map_only(int, lambda n: -n, NESTED) == {"a": (-1, ["x"]), "b": -2}


def test_register_constant_moves_a_value_into_the_structure():
    @dataclass(frozen=True)
    class Constant:
        value: int

    pytree.register_constant(Constant)
    x = torch.ones(1)
    leaves, structure = pytree.tree_flatten((Constant(3), x))
    assert leaves == [x]
    assert pytree.tree_unflatten(leaves, structure) == (Constant(3), x)
