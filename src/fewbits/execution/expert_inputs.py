"""The rows that each expert of a stack multiplies, with its earlier stacks quantized or not."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from fewbits.execution.capture import first_expert_input, input_rows
from fewbits.execution.layerwise import Call
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.modules.replacements import replaced_weight

_TOKENS_AT_ONCE = 4096  # This bounds the activations of an expert that gets most of the tokens.

# The rows that the module's float weights give, or None if they are not needed or not known, and
# the rows that its quantized weights give.
RowPair = tuple[torch.Tensor | None, torch.Tensor]


class Routing(NamedTuple):
    """The arguments of transformers' experts."""

    hidden: torch.Tensor  # [tokens, width]
    experts: torch.Tensor  # [tokens, experts for each token]
    gates: torch.Tensor  # the weight of each of those experts


def routing_of(place: Place, call: Call) -> Routing | None:
    """Returns the routing in a call, or None if the module takes other arguments."""
    bound = inspect.signature(place.module.forward).bind(*call.args, **call.kwargs)
    are_matrices = all(isinstance(each, torch.Tensor) and each.ndim == 2 for each in bound.args)
    if bound.kwargs or len(bound.args) != len(Routing._fields) or not are_matrices:
        return None
    hidden, experts, gates = routing = Routing(*bound.args)
    fits = len(hidden) == len(experts) and experts.shape == gates.shape
    return routing if fits and not experts.is_floating_point() else None


class ExpertInputs:
    """The inputs of one stack of experts, computed for one expert at a time to bound their memory.

    calls: The quantized pass's calls of the module.
    packed: The module's weights that are quantized already, by attribute.
    """

    def __init__(
        self,
        ref: ParameterRef,
        place: Place,
        calls: Sequence[Call],
        packed: Mapping[str, torch.Tensor],
    ) -> None:
        self._place, self.packed = place, packed
        self._routing: Routing | None = None
        self._captured: list[list[torch.Tensor]] = []  # by batch and expert
        routings = [routing for call in calls if (routing := routing_of(place, call))]
        if calls and len(routings) == len(calls):
            self._routing = Routing(*map(torch.cat, zip(*routings, strict=True)))
        else:  # Llama 4 routes before the call, so its experts cannot be run apart.
            with self._quantized():
                self._captured = [input_rows(ref, place, call) for call in calls]

    def of(self, expert: int) -> Iterator[RowPair]:
        """Yields the rows that the expert multiplies by its matrix of the stack, in pieces."""
        if self._routing is None:
            yield from ((None, batch[expert]) for batch in self._captured)
            return
        hidden, experts, gates = self._routing
        routed = (experts == expert).nonzero()
        for first in range(0, len(routed), _TOKENS_AT_ONCE):
            tokens, slots = routed[first : first + _TOKENS_AT_ONCE].T
            route = experts[tokens, slots, None], gates[tokens, slots, None]
            call = Call((hidden[tokens], *route), {})
            with self._quantized():
                q = first_expert_input(self._place, call)
            if q is not None:
                yield first_expert_input(self._place, call) if self.packed else None, q

    def shared(self) -> list[torch.Tensor]:
        """Returns the rows of all tokens, if they are the same whichever expert gets them.

        That holds for gate_up_proj, but the columns of down_proj are each expert's own neurons.
        """
        if self._routing is None:
            return []
        hidden, experts, gates = self._routing
        probe = Call((hidden[:1], torch.zeros_like(experts[:1, :1]), gates[:1, :1]), {})
        row = first_expert_input(self._place, probe)
        is_shared = row is not None and torch.equal(row, hidden[:1].float())
        return [hidden.float()] if is_shared else []

    @contextmanager
    def _quantized(self) -> Iterator[None]:
        with ExitStack() as stack:
            for attribute, weight in self.packed.items():
                stack.enter_context(replaced_weight(self._place.module, attribute, weight))
            yield
