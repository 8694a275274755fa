"""Runs a whole decoder in one call into the core, without any of transformers' code."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fewbits.inference.fusion.attention import ContextKey
from fewbits.inference.fusion.caches import attach
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.parts import ROWS_AT_ONCE
from fewbits.inference.kv_cache import CACHE, new_cache
from fewbits.inference.packed_layer import FLOAT32
from fewbits.kernels.cpu import CpuBackend
from fewbits.kernels.ops.fused import Program, rotary_table
from fewbits.kernels.ops.steps import Context, Experts, Linear, Project, Rotary, Step

_UNDERSTOOD = {
    "input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "inputs_embeds",
    "use_cache", "return_dict", "cache_position",
}  # fmt: skip
_CPU = torch.device("cpu")


class DirectDecoder:
    """A decoder whose layers are all fused, for calls whose mask marks only padding."""

    def __init__(self, coverage: Coverage, backend: CpuBackend) -> None:
        steps, decoder = coverage.whole_body, coverage.architecture.decoder
        assert steps is not None
        assert decoder is not None
        self.body, self.decoder, self._inputs = coverage.body, decoder, [*steps.inputs.values()]
        self._program = Program(backend, steps.main, [coverage.hidden, *steps.inputs])
        self._attention = [*self._program.layers.values()]
        self.has_only_int8 = all(each.int8_options for each in _linears(steps.main))
        kinds = getattr(self.body, decoder.rotary).rope_type if decoder.rotary else {}
        kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
        self.has_fixed_rotary = not any(map(_depends_on_length, kinds))

    def takes(self, cache: Any) -> bool:
        """Tells whether the kernels can read and extend this cache. It packs an empty one."""
        layers = [attach(cache, index, step) for index, step in enumerate(self._attention)]
        return all(layers) and len({(each.length, each.padding) for each in layers if each}) == 1

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the fields of the body's output, or None for a call that it cannot take."""
        config = self.body.config
        ids, embedded = inputs.get("input_ids"), inputs.get("inputs_embeds")
        others = (value for name, value in inputs.items() if name not in _UNDERSTOOD)
        if (ids is None) == (embedded is None) or any(isinstance(v, torch.Tensor) for v in others):
            return None
        source: Any = embedded if ids is None else ids
        if source.ndim != (3 if ids is None else 2) or 0 in source.shape:
            return None
        if embedded is not None and (embedded.dtype != torch.float32 or not embedded.is_cpu):
            return None
        cache = inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        past = 0 if cache is None else cache.get_seq_length()
        if not _are_supported(mask, positions, source.shape[:2], past):
            return None
        if torch.is_grad_enabled() and self._may_need_gradients(embedded):
            return None
        use_cache = config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
        if cache is None and not use_cache and source.shape[1] > ROWS_AT_ONCE:
            return (
                None  # Chunks would need every layer's keys, where a hosted run keeps only one's.
            )
        used = new_cache(config, FLOAT32) if cache is None else cache
        if not self.takes(used):
            return None

        if positions is None:
            positions = torch.arange(past, past + source.shape[1], device=_CPU)[None]
        hidden = self.embed(ids, positions, embedded)
        # An adapter or a hook on the embeddings can also ask for gradients.
        if hidden.requires_grad and torch.is_grad_enabled():
            return None
        if cache is None and not use_cache:
            return {"last_hidden_state": self._run_without_cache(hidden, positions, mask)}
        return {"last_hidden_state": self.run(hidden, used, positions, mask), CACHE: used}

    def _may_need_gradients(self, embedded: torch.Tensor | None) -> bool:
        origin = (
            getattr(self.body, self.decoder.embeddings).weight if embedded is None else embedded
        )
        return bool(origin.requires_grad)

    def embed(
        self,
        ids: torch.Tensor | None,
        positions: torch.Tensor,
        embedded: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the first layer's input."""
        body, decoder = self.body, self.decoder
        hidden: torch.Tensor = (
            getattr(body, decoder.embeddings)(ids) if embedded is None else embedded
        )
        if decoder.embedding_scale:
            hidden = hidden * getattr(body, decoder.embedding_scale)
        return hidden + getattr(body, decoder.positions)(positions) if decoder.positions else hidden

    def run(
        self,
        embedded: torch.Tensor,
        cache: Any,
        positions: torch.Tensor,
        mask: torch.Tensor | None,
        skips_padding: bool = False,
    ) -> torch.Tensor:
        """Returns the last hidden states. The caller must have checked `takes`.

        skips_padding: runs each sequence without its padding, which must all be on the left. The
            cache must be empty, and its sequences then have lengths of their own.
        """
        sequences, tokens, _ = embedded.shape
        layers = cache.layers[: len(self._attention)]
        at_once = min(tokens, max(1, ROWS_AT_ONCE // (1 if skips_padding else sequences)))
        for layer, step in zip(layers, self._attention, strict=True):
            layer.reserve((sequences, *step.heads[1:]), tokens, at_once, _CPU)
        arrays, rotaries = self._arrays(embedded, positions.long())
        natives, lengths = [layer.native for layer in layers], layers[0].lengths(sequences, tokens)

        visible = None if mask is None or mask.all() else mask.bool()[:, None]
        if skips_padding and visible is not None:
            padding = tuple((tokens - visible.sum((1, 2))).tolist())
            for index, first in enumerate(padding):
                one, whole = slice(index, index + 1), [Context(lengths, rotary=r) for r in rotaries]
                contexts = [c.of_sequences(one)._replace(lengths=[tokens - first]) for c in whole]
                self._in_chunks([x[one] for x in arrays], natives, contexts, first, at_once, index)
            for layer in layers:
                layer.padding = padding
        else:
            contexts = [Context(lengths, visible, rotary=rotary) for rotary in rotaries]
            if at_once == tokens:  # Slicing takes time, which a decode step need not spend.
                self._program.run(sequences, tokens, arrays, natives, contexts)
            else:
                self._in_chunks(arrays, natives, contexts, 0, at_once)
        for layer in layers:
            layer.length += tokens
        return arrays[0]

    def run_apart(self, tokens: list[list[int]], caches: list[Any]) -> torch.Tensor:
        """Extends caches of one sequence each, and returns a row of hidden states for each token.

        A row is the very one that `run` gives for that token alone, whatever else is in the pass.
        """
        natives: list[Any] = []
        first_layers, lengths = [], []
        for new, cache in zip(tokens, caches, strict=True):
            first_layers += [len(natives)] * len(new)
            lengths += [cache.layers[0].length + 1 + i for i in range(len(new))]
            for layer, step in zip(cache.layers, self._attention, strict=False):
                layer.reserve((1, *step.heads[1:]), len(new), 1, _CPU)
                natives.append(layer.native)
        ids = torch.tensor([[token] for new in tokens for token in new])
        positions = torch.tensor([[length - 1] for length in lengths])
        arrays, rotaries = self._arrays(self.embed(ids, positions), positions)
        contexts = [Context(lengths, rotary=rotary) for rotary in rotaries]
        self._program.run(len(lengths), 1, arrays, natives, contexts, 0, first_layers)
        for new, cache in zip(tokens, caches, strict=True):
            for layer in cache.layers[: len(self._attention)]:
                layer.length += len(new)
        return arrays[0][:, 0]

    def _arrays(
        self, embedded: torch.Tensor, positions: torch.Tensor
    ) -> tuple[list[torch.Tensor], list[Rotary | None]]:
        """Returns the program's inputs, and the rotary table of each of its contexts."""
        keys: list[Any] = [*self._program.contexts]
        rotaries = [self._rotary(key, embedded, positions) for key in keys]
        call = {"position_ids": positions}
        arrays = [
            embedded.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        ]
        arrays += [each.read(call).expand(len(embedded), -1, -1) for each in self._inputs]
        return arrays, rotaries

    def _in_chunks(
        self,
        arrays: list[torch.Tensor],
        natives: list[Any],
        contexts: list[Context],
        start: int,
        at_once: int,
        first_sequence: int = 0,
    ) -> None:
        """Runs the tokens from `start` on. The contexts describe the pass up to its last token."""
        sequences, tokens, _ = arrays[0].shape
        for first in range(start, tokens, at_once):
            end = min(tokens, first + at_once)
            chunk = [x[:, first:end].contiguous() for x in arrays]
            cut = [_of_tokens(context, first, end, tokens) for context in contexts]
            self._program.run(sequences, end - first, chunk, natives, cut, first_sequence)
            arrays[0][:, first:end] = chunk[0]

    def _run_without_cache(
        self, embedded: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """Runs a few sequences at a time, so that the temporary cache stays small."""
        sequences, tokens, _ = embedded.shape
        step, outputs = max(1, ROWS_AT_ONCE // tokens), []
        for rows in (slice(first, first + step) for first in range(0, sequences, step)):
            cache = new_cache(self.body.config, FLOAT32)
            self.takes(cache)
            where, seen = (
                positions.expand(sequences, -1)[rows],
                None if mask is None else mask[rows],
            )
            outputs.append(self.run(embedded[rows], cache, where, seen))
        return torch.cat(outputs)

    def _rotary(
        self, key: ContextKey, hidden: torch.Tensor, positions: torch.Tensor
    ) -> Rotary | None:
        if self.decoder.rotary is None:
            return None
        module = getattr(self.body, self.decoder.rotary)
        is_per_type = isinstance(module.rope_type, dict)
        kind = module.rope_type[key.layer_type] if is_per_type else module.rope_type
        if _depends_on_length(kind):  # It updates its frequencies when called.
            module(hidden, positions, *[key.layer_type] * is_per_type)
        prefix = f"{key.layer_type}_" if is_per_type else ""
        frequencies, scale = (
            getattr(module, prefix + n) for n in ("inv_freq", "attention_scaling")
        )
        return rotary_table(positions, frequencies.float(), scale)


def _depends_on_length(rope_type: str) -> bool:
    return "dynamic" in rope_type or rope_type == "longrope"


def _linears(steps: Iterable[Step]) -> Iterator[Linear]:
    for step in steps:
        if isinstance(step, Project):
            yield from (target.linear for target in step.targets)
        elif isinstance(step, Experts):
            yield from (step.gate_up, step.down)


def _of_tokens(context: Context, first: int, end: int, tokens: int) -> Context:
    """Returns the context of the tokens from `first` up to `end`, out of `tokens` new ones."""
    lengths, mask, _, _, rotary = context
    later = tokens - end
    if mask is not None:
        mask = mask[..., : mask.shape[-1] - later]
    if rotary is not None:
        rotary = Rotary(rotary.cos[:, first:end], rotary.sin[:, first:end], rotary.pairs)
    return Context([length - later for length in lengths], mask, rotary=rotary)


def _are_supported(mask: Any, positions: Any, shape: tuple[int, ...], past: int) -> bool:
    """Tells whether the mask marks only padding, and each row holds just one sequence."""
    sequences, tokens = shape
    if mask is not None and (
        not isinstance(mask, torch.Tensor) or mask.shape != (sequences, past + tokens)
    ):
        return False
    if positions is None:
        return True
    if positions.shape not in ((1, tokens), (sequences, tokens)) or positions.is_floating_point():
        return False
    return mask is not None or tokens == 1 or bool((positions.diff() == 1).all())
