"""A minimal loop of prefill and decode, which spends far less time in Python than transformers'."""

import inspect
from dataclasses import dataclass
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
from fewbits.inference.sampling import Sampler
from fewbits.modules.stand_ins import with_attributes


@dataclass(frozen=True)
class Stopping:
    """When a sequence ends, and what fills it afterwards."""

    max_tokens: int
    min_tokens: int
    eos_ids: list[int]
    pad_id: int | None
    criteria: Any  # transformers' stopping criteria, besides the length and the EOS tokens


class Forward(Protocol):
    """Returns the logits that follow some new tokens. `mask` covers the cached tokens too."""

    cache: Any
    keeps_tensors_to_itself: bool  # whether nobody else will see a tensor that it makes

    def __call__(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor: ...


class _Direct:
    """Calls the embeddings, the fused steps and the head."""

    keeps_tensors_to_itself = True

    def __init__(self, model: Any, decoder: DirectDecoder, cache: Any, is_own: bool) -> None:
        self.cache, self._decoder, self._config = cache, decoder, model.config
        self._head, self._is_own = model.get_output_embeddings(), is_own

    def __call__(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        skips_padding = False
        if mask is not None and self._is_own:
            if self.cache.layers[0].padding:
                mask = None
            else:
                skips_padding = not self.cache.layers[0].length and bool((mask.diff() >= 0).all())
        embedded = self._decoder.embed(ids, positions)
        return self.logits(self._decoder.run(embedded, self.cache, positions, mask, skips_padding))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._decoder.decoder.logits(self._config, self._head(hidden[:, -1]))


class _ThroughModel:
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
        if mask is None:
            past = 0 if self.cache is None else self.cache.get_seq_length()
            mask = ids.new_ones(len(ids), past + ids.shape[1])
        optional = {"position_ids": positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._names}
        inputs |= {CACHE: self.cache, "attention_mask": mask, "use_cache": True}
        output = self._model(input_ids=ids, return_dict=True, **inputs)
        if self.cache is None and self._model.is_backend_compatible():
            repack(output[CACHE], attention_implementation(self._model.config))
        self.cache = output[CACHE]
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits


def forward_for(model: Any, cache: Any) -> Forward | None:
    """Returns the quickest way to get a model's logits, or None if only `generate` knows one."""
    if not has_usual_generation(model) or model.config.is_encoder_decoder:
        return None
    if isinstance(fused := fused_steps(model.base_model), Fused) and fused.direct:
        format = cache_format_of(model) or FLOAT32
        used = new_cache(model.config, format) if cache is None else cache
        adopt(used, model.config.num_hidden_layers, format)
        direct = _Direct(model, fused.direct, used, cache is None)
        if _only_applies_head(model, fused, direct) and fused.direct.takes(used):
            return direct
    names = {*inspect.signature(model.forward).parameters}
    is_usual = {"input_ids", "attention_mask", CACHE, "use_cache"} <= names
    return _ThroughModel(model, cache, names) if is_usual and model.device.type == "cpu" else None


def _only_applies_head(model: Any, fused: Fused, direct: _Direct) -> bool:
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
        fused.agreeing_heads[type(model)] = torch.allclose(expected[:, -1], direct.logits(hidden))
    return fused.agreeing_heads[type(model)]


def decode_loop(
    model: Any,
    forward: Forward,
    ids: torch.Tensor,
    mask: torch.Tensor,
    sampler: Sampler,
    stopping: Stopping,
    streamer: Any,
) -> list[list[int]]:
    """Prefills and then decodes. Returns the tokens of each step."""
    penalty = model.generation_config.repetition_penalty or 1
    past = 0 if forward.cache is None else forward.cache.get_seq_length()
    positions, new_ids = (mask.cumsum(1) - 1).clamp(min=0)[:, past:], ids[:, past:]
    padded = None if mask.all() else mask
    # Padding is no repetition, so each row's last token stands in for it.
    penalized = ids.where(mask.bool(), ids[:, -1:])
    generated: list[list[int]] = []
    is_done = [False] * len(ids)
    if streamer is not None:
        streamer.put(ids)
    while True:
        logits = forward(new_ids, positions, padded)
        if penalty != 1:
            used = logits.gather(1, penalized)
            logits.scatter_(1, penalized, torch.where(used < 0, used * penalty, used / penalty))
        if len(generated) < stopping.min_tokens:
            ends = [end for end in stopping.eos_ids if 0 <= end < logits.shape[1]]
            logits.numpy()[:, ends] = -torch.inf
        chosen = zip(sampler(logits).tolist(), is_done, strict=True)
        # As in transformers, a finished row is padded only if some token ends sequences.
        tokens = [stopping.pad_id if done and stopping.eos_ids else token for token, done in chosen]
        generated.append(tokens)  # type: ignore[arg-type]
        is_done = [
            done or token in stopping.eos_ids for token, done in zip(tokens, is_done, strict=True)
        ]
        new_ids, positions = torch.tensor([[token] for token in tokens]), positions[:, -1:] + 1
        if streamer is not None:
            streamer.put(new_ids[:, 0])
        if stopping.criteria:
            ids = torch.cat([ids, new_ids], 1)
            stops = zip(stopping.criteria(ids, logits).tolist(), is_done, strict=True)
            is_done = [*map(any, stops)]
        if all(is_done) or len(generated) == stopping.max_tokens:
            break
        penalized = penalized if penalty == 1 else torch.cat([penalized, new_ids], 1)
        padded = None if padded is None else torch.cat([padded, torch.ones_like(new_ids)], 1)
    if streamer is not None:
        streamer.end()
    return generated
