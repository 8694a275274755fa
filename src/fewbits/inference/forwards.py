"""The quickest ways to get a model's next logits, each of which holds a cache."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from fewbits.compat.model_internals import (
    attention_implementation,
    has_usual_generation,
    hook_tables,
)
from fewbits.inference.fused_forward import Fused, fused_steps
from fewbits.inference.fusion.direct import DirectDecoder
from fewbits.inference.fusion.reader import STOCK_PACKAGES, has_hooks
from fewbits.inference.kv_cache import CACHE, CacheHook, adopt, cache_format_of, new_cache, repack
from fewbits.inference.packed_layer import FLOAT32
from fewbits.modules.stand_ins import with_attributes
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.products.plan import plan_of


class Forward(Protocol):
    """Returns the logits that follow some new tokens. `mask` covers the cached tokens too."""

    cache: Any
    keeps_tensors_to_itself: bool  # whether nobody else will see a tensor that it makes

    def __call__(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor: ...

    def read(self, tokens: list[int], every: bool = False) -> torch.Tensor:
        """Extends one sequence, and returns the logits after the last or after every new token."""


def cached_tokens(forward: Forward) -> int:
    return 0 if forward.cache is None else int(forward.cache.get_seq_length())


def crop_to(forward: Forward, tokens: int) -> None:
    """Drops all but the first `tokens` tokens from the cache."""
    if (excess := cached_tokens(forward) - tokens) > 0:
        forward.cache.crop(-excess)


def _one_sequence(forward: Forward, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ids and the positions of new tokens."""
    past = cached_tokens(forward)
    return torch.tensor([tokens]), torch.arange(past, past + len(tokens))[None]


class DirectForward:
    """Calls the embeddings, the fused steps and the head."""

    keeps_tensors_to_itself = True

    def __init__(self, model: Any, decoder: DirectDecoder, cache: Any, is_own: bool) -> None:
        self.cache, self.decoder, self._config = cache, decoder, model.config
        self._head, self._is_own = model.get_output_embeddings(), is_own
        weight = self._head.weight if type(self._head) is torch.nn.Linear else None
        self._has_int8_head = isinstance(weight, Tensor) and plan_of(weight).forward.int8_options

    def __call__(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        skips_padding = False
        if mask is not None and self._is_own:
            if self.cache.layers[0].padding:
                mask = None
            else:
                skips_padding = not self.cache.layers[0].length and bool((mask.diff() >= 0).all())
        embedded = self.decoder.embed(ids, positions)
        hidden = self.decoder.run(embedded, self.cache, positions, mask, skips_padding)
        return self.logits(hidden[:, -1])

    def read(self, tokens: list[int], every: bool = False) -> torch.Tensor:
        ids, positions = _one_sequence(self, tokens)
        hidden = self.decoder.run(self.decoder.embed(ids, positions), self.cache, positions, None)
        last = self.logits(hidden[:, -1])
        return torch.cat([self.logits(hidden[0, :-1]), last]) if every and tokens[1:] else last

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        return self.decoder.decoder.logits(self._config, self._head(rows))

    def logits_apart(self, rows: torch.Tensor) -> torch.Tensor:
        """Gives each row the logits that it gets alone. Sums of floats depend on the batch."""
        if self._has_int8_head or len(rows) == 1:
            return self.logits(rows)
        return torch.cat([*map(self.logits, rows.split(1))])


class ModelForward:
    """Calls the model."""

    def __init__(self, model: Any, cache: Any, names: set[str]) -> None:
        self.cache, self._model, self._names = cache, model, names
        # A cache, a hook or a user's own module may keep a tensor, which autograd could not use.
        self.keeps_tensors_to_itself = cache is None and not any(
            has_hooks(module) or not type(module).__module__.startswith(STOCK_PACKAGES)
            for module in model.modules()
        )

    def __call__(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        return self._logits(ids, positions, mask, 1)[:, 0]

    def read(self, tokens: list[int], every: bool = False) -> torch.Tensor:
        ids, positions = (x.to(self._model.device) for x in _one_sequence(self, tokens))
        return self._logits(ids, positions, None, len(tokens) if every else 1)[0].cpu()

    def _logits(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None, kept: int
    ) -> torch.Tensor:
        if mask is None:
            mask = ids.new_ones(len(ids), cached_tokens(self) + ids.shape[1])
        optional = {"position_ids": positions, "logits_to_keep": kept}
        inputs = {name: value for name, value in optional.items() if name in self._names}
        inputs |= {CACHE: self.cache, "attention_mask": mask, "use_cache": True}
        output = self._model(input_ids=ids, return_dict=True, **inputs)
        if self.cache is None and ids.is_cpu and self._model.is_backend_compatible():
            repack(output[CACHE], attention_implementation(self._model.config))
        self.cache = output[CACHE]
        logits: torch.Tensor = output.logits[:, -kept:].float()
        return logits


def forward_for(model: Any, cache: Any) -> Forward | None:
    """Returns the quickest way to get a model's logits, or None if only `generate` knows one."""
    if not has_usual_generation(model) or model.config.is_encoder_decoder:
        return None
    if isinstance(fused := fused_steps(model.base_model), Fused) and fused.direct:
        format = cache_format_of(model) or FLOAT32
        used = new_cache(model.config, format) if cache is None else cache
        adopt(used, model.config.num_hidden_layers, format)
        direct = DirectForward(model, fused.direct, used, cache is None)
        if _only_applies_head(model, fused, direct) and fused.direct.takes(used):
            return direct
    return through_model(model, cache) if model.device.type == "cpu" else None


def through_model(model: Any, cache: Any) -> Forward | None:
    """Returns a forward that calls the model, if that takes the usual arguments."""
    names = {*inspect.signature(model.forward).parameters}
    is_usual = {"input_ids", "attention_mask", CACHE} <= names
    return ModelForward(model, cache, names) if is_usual else None


def shares_passes(forward: Forward) -> bool:
    """Tells whether tokens can share a pass, and each still get the logits that it gets alone."""
    if not isinstance(forward, DirectForward):
        return False
    return forward.decoder.has_fixed_rotary and not forward.cache.layers[0].padding


def decode_together(forwards: Sequence[Forward], tokens: list[list[int]]) -> list[torch.Tensor]:
    """Extends each sequence of one model by a few tokens, and returns the logits after each token.

    They all share one pass if they can. Otherwise each sequence has its own.
    """
    first = forwards[0]
    if not (isinstance(first, DirectForward) and shares_passes(first)):
        return [each.read(new, True) for each, new in zip(forwards, tokens, strict=True)]
    logits = first.logits_apart(first.decoder.run_apart(tokens, [each.cache for each in forwards]))
    return [logits] if len(tokens) == 1 else [*logits.split([*map(len, tokens)])]


def _only_applies_head(model: Any, fused: Fused, direct: DirectForward) -> bool:
    """Tells whether the model's `forward` does nothing with its body's output that we do not."""
    body, head = model.base_model, model.get_output_embeddings()
    hooks = (hook for m in (model, body) for table in hook_tables(m) for hook in table.values())
    is_stock = type(model).forward.__module__ == type(body).__module__ and head is not None
    if not is_stock or "forward" in vars(model) or has_hooks(head):
        return False
    if any(not isinstance(hook, CacheHook) for hook in hooks):
        return False
    if type(model) not in fused.agreeing_heads:
        # These are far larger than real hidden states, so that a soft cap shows.
        hidden = torch.linspace(-100, 90, fused.coverage.hidden.width, device="cpu")[None, None]
        output = fused.output_class(last_hidden_state=hidden)
        alone = with_attributes(model, {model.base_model_prefix: lambda *_, **__: output})
        expected = type(model).forward(alone, inputs_embeds=hidden, return_dict=True).logits
        fused.agreeing_heads[type(model)] = torch.allclose(expected[0], direct.logits(hidden[0]))
    return fused.agreeing_heads[type(model)]
