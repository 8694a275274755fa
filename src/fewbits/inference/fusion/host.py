"""Calls a module that has no kernel, for a host step."""

import copy
import inspect
from typing import Any, Self

import torch
from transformers.cache_utils import CacheLayerMixin

from fewbits.compat.torch_pytree import tree_leaves
from fewbits.inference.kv_cache import CACHE_NAMES, Call, cache_in


class CacheState:
    """A transformers cache, as the state of one sequence."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.earliest = cache, 0

    @property
    def nbytes(self) -> int:
        held = tree_leaves([vars(layer) for layer in self.cache.layers])
        return sum(x.nbytes for x in held if isinstance(x, torch.Tensor))

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def truncate(self, length: int) -> None:
        if (excess := self.cache.get_seq_length() - length) > 0:
            self.cache.crop(-excess)


class HostModule:
    """A module, with the reason why torch has to run it.

    body: the module with the rotary embedding, if this one needs more than its own rows.
    """

    def __init__(
        self, module: Any, reason: str, layer: int, is_stock: bool, body: Any = None
    ) -> None:
        self.module, self.reason, self.layer, self.is_stock = module, reason, layer, is_stock
        self._body = body
        self._names = [*inspect.signature(type(module).forward).parameters][2:] if body else []
        self._device = next((each.device for each in module.parameters()), None)

    def within(self, x: torch.Tensor, call: Call) -> torch.Tensor:
        """Runs the module with those of its layer's arguments that it takes."""
        given = call | dict.fromkeys(CACHE_NAMES, cache_in(call))
        result = self.module(x, **{name: given[name] for name in self._names if name in given})
        first: torch.Tensor = result[0] if isinstance(result, tuple) else result
        return first

    @torch.no_grad()
    def __call__(self, rows: Any, positions: Any, state: CacheState | None) -> torch.Tensor:
        # The rows' memory is used again, and a hook may keep what it gets.
        x = torch.as_tensor(rows, device=self._device)[None].clone()
        call: Call = {}
        if self._body and state:
            where = torch.as_tensor(positions, device=x.device)[None]
            call = {"cache": state.cache, "position_ids": where, "use_cache": True}
            call["attention_mask"] = self._mask(x, state.cache.layers[self.layer])
            rotary = getattr(self._body, "rotary_emb", None)
            if rotary and "position_embeddings" in self._names:
                is_by_type = isinstance(rotary.rope_type, dict)
                kind = [self._body.config.layer_types[self.layer]] if is_by_type else []
                call["position_embeddings"] = rotary(x, where, *kind)
        return self.within(x, call)[0]

    def _mask(self, x: torch.Tensor, layer: Any) -> torch.Tensor | None:
        """Returns the causal mask of an attention layer. A recurrent one needs none."""
        if not isinstance(layer, CacheLayerMixin):
            return None
        tokens, window = x.shape[1], getattr(layer, "sliding_window", None)
        keys = layer.get_mask_sizes(tokens)[0]
        hidden = x.new_full((1, 1, tokens, keys), torch.finfo(x.dtype).min)
        later = hidden.triu(keys - tokens + 1)
        return later + hidden.tril(keys - tokens - window) if window else later
