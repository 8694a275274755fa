"""Where mlx-lm keeps each of a model's tensors, and how it arranges the values."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fewbits.contents.fields import Array
from fewbits.models.mlx.architectures import ARCHITECTURES
from fewbits.modules.parameters import ParameterRef, saved_refs

NESTED = "language_model."  # what a model with towers puts before its language model's names
_STACKS = (r"(?<=_proj)$", ".weight"), (r"_proj_bias$", "_proj.bias")
# Granite 4 without experts has a plain MLP in mlx-lm.
_DENSE = (
    (r"shared_mlp\.input_linear", "mlp.gate_up_proj"),
    (r"shared_mlp\.output_linear", "mlp.down_proj"),
)
_SHIFTED = re.compile(r"(_layernorm|model\.norm|\.[qk]_norm)\.weight$")


class Placement(NamedTuple):
    ref: ParameterRef
    names: tuple[str, ...]  # two, where mlx-lm keeps the gate and the up projection apart
    is_shifted: bool  # whether the file holds each value plus 1
    is_interleaved: bool  # whether the two take turns row by row, as gpt-oss's do

    def to_file(self, values: torch.Tensor) -> torch.Tensor:
        """Arranges plain values as the file has them, but does not split them."""
        if self.is_shifted:
            return values.float() + 1
        is_turned = self.ref.kind and (self.ref.kind == "convolution" or self.ref.is_transposed)
        return values.mT if is_turned else values

    def from_file(self, values: torch.Tensor) -> torch.Tensor:
        return values.float() - 1 if self.is_shifted else self.to_file(values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values under each of the names."""
        shape = [*self.to_file(torch.empty(self.ref.parameter.shape, device="meta")).shape]
        if len(self.names) > 1:
            shape[self._axis] //= 2
        return tuple(shape)

    @property
    def _axis(self) -> int:
        return -1 if self.names[0].endswith(".bias") else -2

    def split(self, values: Array) -> list[Array]:
        """Divides values, codes or scales among the names."""
        if len(self.names) == 1:
            return [values]
        rows = np.arange(values.shape[self._axis])
        halves = rows.reshape(-1, 2).T if self.is_interleaved else rows.reshape(2, -1)
        return [values.take(half, self._axis) for half in halves]

    def join(self, pieces: Sequence[Array]) -> Array:
        """Undoes `split`."""
        if len(pieces) == 1:
            return pieces[0]
        shape = [*pieces[0].shape]
        shape[self._axis] *= 2
        return np.stack(pieces, self._axis - (not self.is_interleaved)).reshape(shape)


def placements(model: Any, language: Any) -> dict[str, Placement]:
    """Places the tensors of the language model, by their names. `language` is its config."""
    architecture, kind = ARCHITECTURES[language.model_type], language.model_type
    is_dense = kind == "granitemoehybrid" and not language.num_local_experts
    renames = *_STACKS, *architecture.renames, *_DENSE * is_dense
    has_towers, found = model.config.get_text_config() is not model.config, {}
    for ref in saved_refs(model):
        if has_towers and not ref.name.startswith((f"model.{NESTED}", "lm_head.")):
            continue
        name = ref.name.replace(NESTED, "")
        for pattern, spelling in renames:
            name = re.sub(pattern, spelling, name)
        is_split = "gate_up_proj" in name and (is_dense or ".experts." in ref.name)
        names = (name.replace("gate_up", x) for x in ("gate", "up")) if is_split else [name]
        is_shifted = architecture.shifts_norms and bool(_SHIFTED.search(name))
        found[ref.name] = Placement(ref, tuple(names), is_shifted, kind == "gpt_oss")
    return found
