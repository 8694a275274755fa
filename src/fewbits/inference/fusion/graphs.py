"""Describes a whole decoder as a graph, from its embeddings to its head."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.host import CacheState
from fewbits.inference.fusion.reader import NotCoveredError, Reader, Steps
from fewbits.inference.fusion.sublayers import Sink, Source, copy, in_torch, look_up, write
from fewbits.inference.kv_cache import new_cache
from fewbits.inference.packed_attention import is_readable
from fewbits.kernels.ops.cache import cache_codec
from fewbits.numeric.formats import Format, as_format
from fewbits.runtime.graph import Graph, Rotary, RowFormat
from fewbits.runtime.steps import HEAD_STEP, Attend, Buffer, Host


def graph_of(model: Any, coverage: Coverage, cache_format: Format | None) -> Graph:
    """Raises `NotCoveredError` if the model is not a decoder with a head."""
    body, reader, hidden = coverage.body, coverage.reader, coverage.hidden
    decoder = coverage.architecture.decoder
    config = body.config
    head = model.get_output_embeddings()
    if decoder is None or head is None:
        raise NotCoveredError("it is not a decoder with a head")
    if decoder.inputs and coverage.reasons:  # Its layers take arguments that only its body makes.
        raise NotCoveredError(next(iter(coverage.reasons.values())))

    reader.steps = Steps()
    look_up(reader, reader.get(body, decoder.embeddings), hidden)
    if decoder.embedding_scale:
        copy(reader, Source(hidden), Sink(hidden), scale=reader.get(body, decoder.embedding_scale))
    if decoder.positions:
        look_up(
            reader,
            reader.get(body, decoder.positions),
            added := Buffer("positions", hidden.width),
            1,
        )
        copy(reader, Source(added), Sink(hidden, True))
    if decoder.inputs:
        decoder.inputs.emit(reader, body, Source(hidden), Sink(hidden))
    cut = 0
    for index, layer in enumerate(coverage.layers[: config.num_hidden_layers]):
        reader.index = index
        if index in coverage.fused:
            reader.steps += coverage.fused[index]
        else:
            in_torch(reader, layer, coverage.reasons[index], Source(hidden), Sink(hidden), True)
        # The layers after the last one with keys of its own are needed only for logits.
        cut = len(reader.steps.main) if index < coverage.first_sharing else cut
    logits = _emit_head(reader, body, coverage, head)
    for child in body.children():
        if child is not reader.get(body, coverage.architecture.layers):
            reader.require_stock(child)

    steps, format = reader.steps.main, cache_format or as_format(body.dtype)
    attention = [step for step in steps if isinstance(step, Attend)]
    if not all(step.is_causal for step in attention):
        raise NotCoveredError("its attention is not causal")
    if reader.storage.is_for_core and not is_readable(format):
        raise NotCoveredError(f"the cache's groups are no multiple of {HEAD_STEP}")
    module = reader.get(body, decoder.rotary) if decoder.rotary else None
    keys: set[Any] = {step.context for step in attention}
    rotaries = {key: module and _rotary(module, key.layer_type) for key in keys}
    is_stateful = any(isinstance(step, Host) and step.is_stateful for step in steps)
    if is_stateful and has_changing_rotary(config):
        raise NotCoveredError(
            "a layer in torch has a rotary embedding that changes with the length"
        )

    def new_state() -> CacheState:
        return CacheState(
            new_cache(config, cache_format) if cache_format else DynamicCache(config=config)
        )

    codecs = {step.heads.dims: cache_codec(format, step.heads.dims) for step in attention}
    formats = {dims: RowFormat(*x.row_bytes, x.native, x) for dims, x in codecs.items()}
    inputs = {each.out.buffer for each in reader.steps.inputs}
    return Graph(
        steps[:cut],
        steps[cut:],
        [hidden, *inputs],
        logits,
        rotaries,
        formats,
        new_state if is_stateful else None,
    )


def _emit_head(reader: Reader, body: Any, coverage: Coverage, head: Any) -> Buffer:
    decoder, hidden, config = coverage.architecture.decoder, coverage.hidden, body.config
    assert decoder is not None
    try:
        reader.require_stock(reader.get(body, decoder.norm))
        copy(reader, Source(hidden, reader.norm(body, decoder.norm)), Sink(hidden))
    except NotCoveredError as error:
        in_torch(reader, reader.get(body, decoder.norm), str(error), Source(hidden), Sink(hidden))
    linear = reader.linear(head, "")
    logits = Buffer("head", linear.outputs)
    write(reader, hidden, linear, Sink(logits))
    if decoder.logit_divisor:
        copy(
            reader,
            Source(logits),
            Sink(logits),
            scale=1 / reader.get(config, decoder.logit_divisor),
        )
    if cap := decoder.soft_cap and reader.get(config, decoder.soft_cap):
        copy(reader, Source(logits), Sink(logits), scale=1 / cap)
        copy(reader, Source(logits), Sink(logits), scale=cap, activation="tanh")
    return logits


def has_changing_rotary(config: Any) -> bool:
    """Tells whether a rotary embedding's frequencies depend on the length of the sequence."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = (each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict))
    return not {"dynamic", "longrope"}.isdisjoint(kinds)


def _rotary(module: Any, layer_type: str) -> Rotary:
    config, by_type = module.config, isinstance(module.rope_type, dict)
    prefix, options = (f"{layer_type}_", {"layer_type": layer_type}) if by_type else ("", {})
    settings = config.rope_parameters[layer_type] if by_type else config.rope_parameters

    def floats(frequencies: torch.Tensor) -> Any:
        return frequencies.detach().cpu().float().numpy()

    scale = getattr(module, f"{prefix}attention_scaling")
    if settings["rope_type"] not in ("dynamic", "longrope"):
        return Rotary(floats(getattr(module, f"{prefix}inv_freq")), scale)
    short = floats(getattr(module, f"{prefix}original_inv_freq"))
    if settings["rope_type"] == "dynamic":
        limit = config.max_position_embeddings
        factor = settings["factor"]
        base = settings["rope_theta"]
        return Rotary(short, scale, limit, None, factor, base)
    limit = settings["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=limit + 1, **options)
    return Rotary(short, scale, limit, floats(long))
