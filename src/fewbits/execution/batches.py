"""Turning the inputs that users give into a list of batches, and running any model on a batch.

A batch is a tensor, which becomes the model's first argument, or a mapping of keyword arguments.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from fewbits.compat.torch_pytree import tree_leaves
from fewbits.errors import InputError, InputTypeError
from fewbits.tensors.core.inputs import as_plain

# The batches of a chunk run side by side, so this bounds the hidden states in memory. A streamed
# model is read once for each chunk.
_CHUNK_TOKENS = 4096
# An image or a sound has no token ids to count, so it counts as this many tokens.
_TOKENS_PER_EXAMPLE = 256
_EXPECTED = "token ids, a mapping such as a tokenizer returns, or a list of either"


def windows(ids: torch.Tensor, context: int) -> list[object]:
    """Cuts a sequence into batches of one window of `context` tokens. The last may be shorter."""
    return [window[None] for window in ids.split(context)]


def _as_input(values: object) -> torch.Tensor:
    """Converts values to a tensor, and token ids to the int64 that embeddings take."""
    tensor = as_plain(values)
    is_ids = not tensor.is_floating_point() and tensor.dtype != torch.bool and tensor.ndim <= 2
    return tensor.long() if is_ids else tensor


def as_batches(inputs: object, context: int) -> list[object]:
    """Returns `inputs` as batches. A sequence of ids is cut into windows, a matrix into rows."""
    if isinstance(inputs, str):
        raise InputTypeError(f"expected {_EXPECTED}, not text; tokenize it first")
    if isinstance(inputs, Mapping):
        batch = {
            k: _as_input(v) if isinstance(v, list | np.ndarray) else v for k, v in inputs.items()
        }
        if getattr(batch.get("input_ids"), "ndim", 0) != 1:
            return [batch]
        pieces = zip(*(windows(values, context) for values in batch.values()), strict=True)
        return [dict(zip(batch, piece, strict=True)) for piece in pieces]
    are_numbers = isinstance(inputs, list) and inputs and isinstance(inputs[0], int | float)
    if are_numbers or isinstance(inputs, torch.Tensor | np.ndarray):
        tensor = _as_input(inputs)
        if tensor.numel() == 0:
            return []
        if tensor.is_floating_point() or tensor.ndim > 2:
            return [torch.atleast_2d(tensor)]
        return windows(tensor, context) if tensor.ndim == 1 else [*tensor.split(1)]
    if isinstance(inputs, Iterable):
        return [batch for item in inputs for batch in as_batches(item, context)]
    raise InputTypeError(f"expected {_EXPECTED}, not {type(inputs).__name__}")


def token_ids(batch: object) -> torch.Tensor | None:
    """Returns the token ids of a batch, or None if it has other inputs."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    return ids if isinstance(ids, torch.Tensor) and not ids.is_floating_point() else None


def bare_ids(batches: list[object]) -> list[Any]:
    """Returns the batches that are a tensor of token ids, with no mask or other input."""
    return [batch for batch in batches if batch is token_ids(batch)]


def token_count(batch: object) -> int:
    if (ids := token_ids(batch)) is not None:
        return ids.numel()
    tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim)
    return _TOKENS_PER_EXAMPLE * next(map(len, tensors), 1)


def chunks(batches: list[object], tokens: int = _CHUNK_TOKENS) -> list[list[object]]:
    """Groups consecutive batches into chunks of at most `tokens`. A larger batch goes alone."""
    result: list[list[object]] = []
    room = 0
    for batch in batches:
        size = token_count(batch)
        if size > room:
            result.append([])
            room = tokens
        result[-1].append(batch)
        room -= size
    return result


def subsample(batches: list[object], tokens: int, batch_tokens: int) -> list[object]:
    """Returns evenly spaced batches that have about `tokens` tokens in all, `joined`."""
    step = max(1, sum(map(token_count, batches)) // tokens)
    return joined(batches[::step], batch_tokens)


def joined(batches: list[object], batch_tokens: int) -> list[object]:
    """Concatenates consecutive windows of ids of equal length, up to `batch_tokens` in a batch."""
    result: list[object] = []
    for chunk in chunks(batches, batch_tokens):
        ids = bare_ids(chunk)
        are_alike = len(ids) == len(chunk) and len({each.shape[1:] for each in ids}) == 1
        result += [torch.cat(ids)] if are_alike else chunk
    return result


def text_config(model_or_config: Any) -> Any:
    """Returns the config with the vocabulary and the layers, which a multimodal config nests."""
    config = getattr(model_or_config, "config", model_or_config)
    if not hasattr(config, "get_text_config"):
        return config
    try:
        return config.get_text_config()
    except ValueError:  # There is one for an encoder and one for a decoder.
        return config.get_text_config(decoder=True)


def longest_context(model_or_config: Any) -> int | None:
    """Returns the most tokens that the model takes at once, or None if it states no limit."""
    config = text_config(model_or_config)
    longest: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    # Where each kind of layer has its own settings, the stated limit is the scaled one already.
    by_layer = [each for each in rope.values() if isinstance(each, dict)]
    kinds = ("yarn",) if by_layer else ("yarn", "linear", "dynamic")
    scaled = [
        int((each.get("original_max_position_embeddings") or longest) * each["factor"])
        for each in by_layer or [rope]
        if longest and each.get("rope_type") in kinds and each.get("factor")
    ]
    return longest and max([longest, *scaled])


def longest_input(model: Any) -> int | None:
    """Is `longest_context`, less the positions that RoBERTa and its relatives skip."""
    skipped = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    is_table = isinstance(getattr(model.base_model, "embeddings", None), nn.Embedding)
    longest = longest_context(model)
    return longest and longest - (0 if skipped is None or is_table else int(skipped) + 1)


def is_causal(model: Any) -> bool:
    """Returns whether `model` is a decoder-only transformers model that generates text."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return (
        generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    )


def is_assistant(model: Any) -> bool:
    """Tells whether a model is one of Gemma 4's drafts, which need another's keys and state."""
    return hasattr(getattr(model, "config", None), "backbone_hidden_size")


def require_standalone(model: Any) -> None:
    if is_assistant(model):
        raise InputError(
            f"a {type(model).__name__} guesses from a Gemma 4's state, and cannot run alone; give "
            "it to that model as its draft, where the commands quantize it as it loads"
        )


def check_inputs(model: nn.Module, batches: list[object]) -> None:
    """Raises if a token id is outside the vocabulary, or a sequence is too long for the model."""
    config, longest = getattr(model, "config", None), longest_context(model)
    # An encoder-decoder's text config is the decoder's, but the ids go to the encoder.
    input_config = config if getattr(config, "is_encoder_decoder", False) else text_config(config)
    size = getattr(input_config, "vocab_size", None)
    # The tokens that stand for an image or a sound may lie beyond the text model's vocabulary.
    outer = {} if input_config is config else vars(config)
    placeholders = [v for k, v in outer.items() if k.endswith(("_token_id", "_token_index"))]
    for ids in map(token_ids, batches):
        if ids is None or not ids.numel():
            continue
        if size and any(i not in placeholders for i in ids[(ids < 0) | (ids >= size)].tolist()):
            raise InputError(
                f"token ids must be from 0 to {size - 1}; is this the model's tokenizer?"
            )
        if longest and ids.shape[-1] > longest:
            raise InputError(f"this model takes {longest} tokens at once, not {ids.shape[-1]}")


@contextmanager
def recording_gradients() -> Iterator[None]:
    # In a GPU's own autograd thread, cuBLAS would warn that it has no context yet.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode without gradients, and restores each module's mode on exit."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _caches_by_default(model: Any) -> bool:
    """Returns whether `model` fills a KV cache by default, and takes `use_cache` to stop that."""
    if not hasattr(model, "can_generate"):
        return False
    if getattr(model.config, "use_cache", False):
        return True
    # Not every model that contains a text model passes this argument on.
    return getattr(text_config(model), "use_cache", False) and (
        is_causal(model) or "use_cache" in inspect.signature(model.forward).parameters
    )


def run(model: Any, batch: object, **options: object) -> Any:
    """Calls the model on a tensor, or on a mapping of keyword arguments.

    Tensors are moved to the model's device, and floats converted to its dtype. If an
    encoder-decoder is given no decoder inputs, its decoder gets the start token, followed by the
    encoder's token ids if there are any.
    """
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))

    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(like.device, like.dtype if value.is_floating_point() else None)

    given = {name: moved(v) for name, v in batch.items()} if isinstance(batch, Mapping) else {}
    first = () if isinstance(batch, Mapping) else (moved(batch),)
    config = getattr(model, "config", None)
    if _caches_by_default(model):
        options = {"use_cache": False} | options
    has_decoder_inputs = given.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
    if getattr(config, "is_encoder_decoder", False) and not has_decoder_inputs:
        start = getattr(config, "decoder_start_token_id", None)
        if start is not None:
            ids, source = moved(token_ids(batch)), next(iter(first or given.values()))
            starts = torch.full((len(source), 1), start, device=like.device)
            shifted = starts if ids is None else torch.cat([starts, ids[:, :-1]], 1)
            given["decoder_input_ids"] = shifted
    return model(*first, **options | given)


def main_output(output: Any) -> tuple[torch.Tensor, bool]:
    """Returns the tensor by which a model's output is compared, and whether it holds logits.

    It is `output.logits`, or else the first float tensor, and all but its last axis are positions.
    A bare tensor is taken for logits unless it has the shape of an image or a single value.
    """
    logits = getattr(output, "logits", None)
    if getattr(output, "start_logits", None) is not None:  # Each is a choice among the tokens.
        logits = torch.stack([output.start_logits, output.end_logits], 1)
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    floats = (
        leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    )
    values = next(floats, None) if logits is None else logits
    if values is None:
        raise InputTypeError(
            f"the model returns a {type(output).__name__} with no floats to compare"
        )
    are_logits = (logits is not None or values is output) and values.ndim <= 3
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    return values, are_logits and values.shape[-1] > 1


def unpadded_positions(values: torch.Tensor, batch: object) -> torch.Tensor:
    """Returns a mask over the positions of the output `values`, which is False at padding."""
    given = batch if isinstance(batch, Mapping) else {}
    name = "decoder_attention_mask" if "decoder_input_ids" in given else "attention_mask"
    mask = given.get(name)
    if isinstance(mask, torch.Tensor) and mask.shape == values.shape[:-1]:
        return mask.to(values.device).bool()
    return torch.ones(values.shape[:-1], dtype=torch.bool, device=values.device)
