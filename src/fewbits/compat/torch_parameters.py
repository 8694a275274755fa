"""The private table in which a torch module keeps its parameters."""

from typing import Any

from torch import nn


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own parameters by name. Unlike `setattr`, the table takes any tensor."""
    return module._parameters
