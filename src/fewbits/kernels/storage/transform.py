"""The change of basis between a matrix's columns and the columns that it stores."""

from typing import NamedTuple

import torch

from fewbits.errors import InputError


class InputTransform(NamedTuple):
    """Relates a weight to its stored form: `x @ undo(stored).T == apply(x) @ stored.T`.

    The fields are the parts of kind "transform" in `numeric/parts.py`, under the same names.
    """

    order: torch.Tensor  # the tensor's column that each stored column stands for, in int32

    def apply(self, activations: torch.Tensor) -> torch.Tensor:
        """Returns the activations as the stored columns multiply them."""
        return activations[..., self.order]

    def undo(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns the weight that a matrix of stored columns stands for."""
        return stored[:, self.order.argsort()]

    def require_valid(self) -> None:
        """Raises unless the transform can be undone, which one from a damaged file may not be."""
        if not self.order.sort().values.equal(torch.arange(len(self.order)).to(self.order)):
            raise InputError("its order does not name each column once")
