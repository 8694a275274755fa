"""What the passes of `gptq_pass` give to a layer: calls that wait there, and sums of others."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import nn
from torch.nn.functional import linear

from fewbits.compat.introspection import version_of
from fewbits.execution.capture import input_rows
from fewbits.execution.layerwise import Call
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.quantization.statistics import HessianSum, with_heavier_first_tokens


@dataclass(frozen=True)
class LayerInputs:
    """The calls of one module that holds a weight."""

    ref: ParameterRef
    place: Place
    order: torch.Tensor | None  # the order in which the weight's columns are quantized
    has_sinks: bool  # whether the first token of a sequence is an attention sink
    calls: list[Call]  # those that the Hessian is summed over
    float_calls: list[Call | None]  # the float pass's for each of those, if it came here
    # If the outputs are added to the residual stream, times a factor, these are the float pass's
    # stream and the quantized pass's, for each call.
    streams: list[list[torch.Tensor]] | None = None
    stream_factor: float = 1

    def for_hessian(self) -> Iterator[torch.Tensor]:
        """Yields Q for each batch, of a weight that has one part."""
        for call in self.calls:
            (q,) = self.rows(call)
            yield with_heavier_first_tokens(q, call) if self.has_sinks and self._is_linear else q

    def errors(self, weight: torch.Tensor | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields X - Q and Q for each batch, unless routing gave them different numbers of rows.

        Given the weight, it yields what the outputs would have to make up for, in place of X - Q.
        """
        batches = zip_longest(self.float_calls, self.calls, self.streams or ())
        for float_call, call, streams in batches:
            if not float_call:
                continue
            (x,), (q,) = self.rows(float_call), self.rows(call)
            if x.shape != q.shape:
                continue
            errors = x - q if weight is None else linear(x - q, weight)
            if [each.numel() for each in streams or ()] == 2 * [errors.numel()]:
                errors += (streams[0].float() - streams[1]).reshape_as(errors) / self.stream_factor
            yield errors, q

    def rows(self, call: Call) -> list[torch.Tensor]:
        """Returns a call's inputs, with a matrix for each of the weight's parts."""
        rows = input_rows(self.ref, self.place, call)
        return rows if self.order is None else [each[:, self.order] for each in rows]

    @property
    def _is_linear(self) -> bool:
        return (self.ref.kind, self.ref.role) == ("matrix", "weights")

    def key(self) -> list[tuple[int, int]] | None:
        """Returns a key that linear layers share if they get the very same tensors, or else None.

        The key holds ids, so it is valid only while this object is alive.
        """
        calls = [*self.calls, *filter(None, self.float_calls)]
        if not self._is_linear or self.order is not None or not all(call.args for call in calls):
            return None
        return [(id(call.args[0]), version_of(call.args[0])) for call in calls]


class UnpairedInputs:
    """What is kept of the passes that run through a block without waiting for it to be quantized.

    A linear layer's inputs are added to its Hessian at once. A stack of experts has too many
    Hessians for that, so its calls are kept, which hold one hidden state for each token. Inputs
    are copied, since the pass goes on, and may change them in place.
    """

    def __init__(self) -> None:
        self._sums: dict[ParameterRef, HessianSum] = {}
        self._calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self._first: dict[nn.Module, ParameterRef] = {}  # A module's stacks share its calls.
        self._last: LayerInputs | None = None
        self._released: ParameterRef | None = None

    def add(self, inputs: LayerInputs) -> None:
        ref, last = inputs.ref, self._last
        if ref.kind == "experts" and ref is self._first.setdefault(inputs.place.module, ref):
            self._calls[inputs.place.module] += deepcopy(inputs.calls)
        if ref.kind != "matrix":
            return
        # Layers such as q_proj, k_proj and v_proj share a sum, to which the first of them adds.
        shared = last and last.key() and last.key() == inputs.key() and self._sums.get(last.ref)
        if shared and self._sums.setdefault(ref, shared) is shared:
            return
        for rows in inputs.for_hessian():
            if ref not in self._sums:
                self._sums[ref] = HessianSum(rows)
            self._sums[ref].add(rows.clone())
        self._last = inputs

    def calls(self, module: nn.Module) -> list[Call]:
        return self._calls.get(module, [])

    def release(self, ref: ParameterRef) -> None:
        """Says that a weight's sum is asked for only once more, which then needs no copy."""
        self._released = ref

    def sum(self, ref: ParameterRef, like: torch.Tensor) -> HessianSum:
        """Returns the Hessian so far, for the caller to finish."""
        own = self._sums.get(ref) or HessianSum(like)
        if ref is self._released:
            self._sums.pop(ref, None)
        return deepcopy(own) if own in self._sums.values() else own

    def forget(self, module: nn.Module, weights: list[ParameterRef]) -> None:
        """Frees what was kept for a module, whose weights have been quantized."""
        self._calls.pop(module, None)
        for ref in weights:
            self._sums.pop(ref, None)
