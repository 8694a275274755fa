"""Listing an MLX checkpoint's tensors as those of the transformers model."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fewbits.checkpoints.assembly import assemble, fields_of, to_torch
from fewbits.checkpoints.foreign import mlx
from fewbits.contents.fields import Fields
from fewbits.contents.listing import Fetch, Listed, Listing, wrong_shape
from fewbits.errors import InputError
from fewbits.models.carrying import Read
from fewbits.models.mlx.placements import NESTED, Placement, placements
from fewbits.modules.meta_model import untied_skeleton
from fewbits.tensors.core.weights import exact_values


def transformers_listing(listing: Listing, read: Read, config: Any) -> tuple[Listing, Read]:
    """Lists the tensors with transformers' names, and reads them in its arrangement."""
    is_nested = any(each.name.startswith(NESTED) for each in listing.tensors)
    stored = {
        each.name.removeprefix(NESTED): each
        for each in listing.tensors
        if each.name.startswith(NESTED) or not is_nested
    }
    if len(stored) < len(listing.tensors):
        warnings.warn("fewbits reads only the language model of an MLX checkpoint", stacklevel=1)
    tensors, plain = [], dict[str, Callable[[], torch.Tensor]]()
    for name, placement in placements(untied_skeleton(config), config).items():
        shape, names, packed = tuple(placement.ref.parameter.shape), placement.names, None
        if name == "lm_head.weight" and name not in stored and config.tie_word_embeddings:
            continue
        if names[0].endswith(".kv_b_proj.weight") and names[0] not in stored:
            heads, rank = config.num_attention_heads, config.kv_lora_rank
            keys, values = (names[0].replace("kv_b_proj", x) for x in ("embed_q", "unembed_out"))
            pieces = [
                _take(stored, keys, (heads, rank, config.qk_nope_head_dim)),
                _take(stored, values, (heads, config.v_head_dim, rank)),
            ]
            plain[name], storage = partial(_latent, pieces, read), "float32"
        else:
            pieces = [_take(stored, each, placement.shape) for each in names]
            plain[name] = partial(_plain, placement, pieces, read)
            is_plain = not any(each.read for each in pieces) and not placement.is_shifted
            storage = pieces[0].storage if is_plain and len(pieces) == 1 else "float32"
            # transformers holds most routers in layers that have no kernel, so those are decoded.
            if placement.ref.role and all(each.read for each in pieces):
                packed = partial(_packed, placement, pieces, read)
        size = sum(each.bytes for each in pieces)
        tensors.append(Listed(name, shape, storage, size, read=packed))
    for name in stored:
        raise InputError(f"a {config.model_type} model has no place for {name}")
    return Listing(mlx.METHOD, tensors), lambda name: plain[name]()


def _take(stored: dict[str, Listed], name: str, shape: tuple[int, ...]) -> Listed:
    if (tensor := stored.pop(name, None)) is None:
        raise InputError(f"it lacks its tensor {name}")
    if not tensor.read and "float" not in tensor.storage:
        raise InputError(f"{name} is {tensor.storage}, with no scales that fewbits knows of")
    if tensor.shape != shape:
        raise wrong_shape(name, tensor.shape, shape)
    return tensor


def _values(tensor: Listed, read: Read) -> torch.Tensor:
    if tensor.read is None:
        return read(tensor.name)
    return exact_values(assemble(fields_of(tensor, read), tensor.shape))


def _plain(placement: Placement, pieces: list[Listed], read: Read) -> torch.Tensor:
    first, *others = (_values(each, read) for each in pieces)
    if others:
        first = to_torch(placement.join([each.float().numpy() for each in (first, *others)]))
    return placement.from_file(first).contiguous()


def _packed(placement: Placement, pieces: list[Listed], read: Read, _: Fetch) -> Fields:
    layers = mlx.in_one_format([fields_of(each, read) for each in pieces])
    rows = pieces[0].shape[:-1]
    parts: Any = {}
    for part, first in layers[0].arrays.items():
        joined = placement.join([each.arrays[part].reshape(*rows, -1) for each in layers])
        parts[part] = joined.reshape(-1, first.shape[1])
    return replace(layers[0], **parts)


def _latent(pieces: list[Listed], read: Read) -> torch.Tensor:
    """Joins latent attention's projection, whose keys mlx-lm has transposed and then grouped."""
    keys, values = (_values(each, read).float() for each in pieces)
    return torch.cat([keys.mT, values], 1).flatten(0, 1)
