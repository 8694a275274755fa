"""Describes a whole decoder as a graph, from its embeddings to its head."""

from collections.abc import Hashable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.host import CacheState
from fewbits.inference.fusion.reader import NotCoveredError, Reader, Steps
from fewbits.inference.fusion.sublayers import Sink, Source, copy, in_torch, look_up, write
from fewbits.inference.fusion.vision import vision_of
from fewbits.inference.kv_cache import CacheFormats, new_cache
from fewbits.inference.packed_attention import has_kernel
from fewbits.kernels.ops.cache import CacheCodec, cache_codec
from fewbits.numeric.formats import as_format
from fewbits.runtime.graph import Graph, Rotary
from fewbits.runtime.images import AXES
from fewbits.runtime.steps import HEAD_STEP, Attend, Buffer, Host, PlaceImages, Step


def graph_of(model: Any, coverage: Coverage, cache_formats: CacheFormats | None) -> Graph:
    """Raises `NotCoveredError` if the model is not a decoder with a head."""
    body, reader, hidden = coverage.body, coverage.reader, coverage.hidden
    decoder = coverage.architecture.decoder
    config = body.config
    head = model.get_output_embeddings()
    if decoder is None or head is None:
        raise NotCoveredError("it is not a decoder with a head")
    if decoder.inputs and coverage.reasons:  # Its layers take arguments that only its body makes.
        raise NotCoveredError(next(iter(coverage.reasons.values())))

    vision = vision_of(model.config)
    has_levels = vision and vision.has_deepstack
    levels = model.config.vision_config.deepstack_visual_indexes if has_levels else ()
    reader.steps = Steps()
    emit_embeddings(coverage, hidden, bool(vision))
    if decoder.positions:
        added = Buffer("positions", hidden.width)
        look_up(reader, reader.get(body, decoder.positions), added, 1)
        copy(reader, Source(added), Sink(hidden, True))
    if decoder.inputs:
        decoder.inputs.emit(reader, body, Source(hidden), Sink(hidden))
    cut = None
    for index, layer in enumerate(coverage.layers[: config.num_hidden_layers]):
        # The layers after the last one with keys of its own are needed only for logits.
        cut = len(reader.steps.main) if index == coverage.first_sharing else cut
        reader.index = index
        if index in coverage.fused:
            reader.steps += coverage.fused[index]
        else:
            in_torch(reader, layer, coverage.reasons[index], Source(hidden), Sink(hidden), True)
        reader.steps.main += [PlaceImages(hidden, index + 1)] * (index < len(levels))
    _emit_last_norm(reader, reader.get(body, decoder.norm), hidden)
    cut = cut or len(reader.steps.main)
    logits = _emit_head(coverage, head)
    for child in body.children():
        if child is not reader.get(body, coverage.architecture.layers):
            reader.require_stock(child)

    steps = reader.steps.main
    format, wider, _ = cache_formats or CacheFormats(as_format(body.dtype))
    attention = [step for step in steps if isinstance(step, Attend)]
    if not all(step.is_causal for step in attention):
        raise NotCoveredError("its attention is not causal")
    if reader.storage.is_for_core and not has_kernel(format):
        raise NotCoveredError(f"the cache's groups are no multiple of {HEAD_STEP}")
    rotaries: dict[Any, Any] = rotaries_of(coverage, steps, bool(vision))
    is_stateful = any(isinstance(step, Host) and step.is_stateful for step in steps)
    if is_stateful and has_changing_rotary(config):
        raise NotCoveredError(
            "a layer in torch has a rotary embedding that changes with the length"
        )

    def new_state() -> CacheState:
        return CacheState(
            new_cache(config, cache_formats) if cache_formats else DynamicCache(config=config)
        )

    formats: dict[Hashable, CacheCodec] = {}
    for step in attention:
        key: Any = step.layer
        formats[step.heads.dims] = cache_codec(format, step.heads.dims)
        if key.layer in wider:
            formats[key, step.heads.dims] = cache_codec(wider[key.layer], step.heads.dims)
    inputs = {each.out.buffer for each in reader.steps.inputs}
    return Graph(
        steps[:cut],
        steps[cut:],
        [hidden, *inputs],
        logits,
        rotaries,
        formats,
        new_state if is_stateful else None,
        {key for key in rotaries if vision and key.layer_type in vision.bidirectional},
        max(0, getattr(config, "pad_token_id", None) or 0),
    )


def emit_embeddings(coverage: Coverage, out: Buffer, has_images: bool) -> None:
    reader, body, decoder = coverage.reader, coverage.body, coverage.architecture.decoder
    assert decoder is not None
    look_up(reader, reader.get(body, decoder.embeddings), out)
    reader.steps.main += [PlaceImages(out)] * has_images
    if decoder.embedding_scale:
        copy(reader, Source(out), Sink(out), scale=reader.get(body, decoder.embedding_scale))


def _emit_last_norm(reader: Reader, module: Any, hidden: Buffer) -> None:
    try:
        reader.require_stock(module)
        copy(reader, Source(hidden, reader.norm(module, "")), Sink(hidden))
    except NotCoveredError as error:
        in_torch(reader, module, str(error), Source(hidden), Sink(hidden))


def _emit_head(coverage: Coverage, head: Any) -> Buffer:
    reader, decoder = coverage.reader, coverage.architecture.decoder
    assert decoder is not None
    linear = reader.linear(head, "")
    write(reader, coverage.hidden, linear, Sink(logits := Buffer("head", linear.outputs)))
    if decoder.logit_divisor:
        scale = 1 / reader.get(reader.config, decoder.logit_divisor)
        copy(reader, Source(logits), Sink(logits), scale=scale)
    if cap := decoder.soft_cap and reader.get(reader.config, decoder.soft_cap):
        copy(reader, Source(logits), Sink(logits), scale=1 / cap)
        copy(reader, Source(logits), Sink(logits), scale=cap, activation="tanh")
    return logits


def rotaries_of(
    coverage: Coverage, steps: list[Step], has_images: bool
) -> dict[Hashable, Rotary | None]:
    """Returns the rotary embedding of each context that the steps attend in."""
    decoder: Any = coverage.architecture.decoder
    module = coverage.reader.get(coverage.body, decoder.rotary) if decoder.rotary else None
    keys: set[Any] = {step.context for step in steps if isinstance(step, Attend)}
    axes = _axes(module) if has_images and hasattr(module, "mrope_section") else None
    return {key: module and _rotary(module, key.layer_type)._replace(axes=axes) for key in keys}


def _axes(module: Any) -> Any:
    """Finds the axis that each frequency follows, by moving along one at a time."""
    device = module.inv_freq.device
    _, sin = module(torch.zeros(1, device=device), torch.eye(AXES, device=device).long()[:, None])
    return sin[0, :, : len(module.inv_freq)].abs().argmax(0).cpu().numpy()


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
        factor, base = settings["factor"], settings["rope_theta"]
        return Rotary(short, scale, config.max_position_embeddings, None, factor, base)
    limit = settings["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=limit + 1, **options)
    return Rotary(short, scale, limit, floats(long))
