"""Each test names a private part of torch, and fails if a release of torch changes it."""

import torch

from fewbits.compat.introspection import version_of


def test_tensor_version_counts_changes_in_place():
    x = torch.zeros(4)
    before = version_of(x)
    x.add(1)
    assert version_of(x) == before
    x[:2].add_(1)
    assert version_of(x) > before
