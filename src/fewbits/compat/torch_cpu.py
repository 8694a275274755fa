"""The private function of torch that calibration calls on a CPU."""

import torch


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `x @ weight.T` from oneDNN, with no gradient."""
    out: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return out
