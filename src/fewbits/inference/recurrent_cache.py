"""Lets the core update the recurrent states of a transformers cache in place."""

from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from fewbits.runtime.steps import Recurrent


def attach_state(cache: Any, step: Recurrent, sequences: int) -> torch.Tensor | None:
    """Returns a step's state for each sequence, or None if the core cannot update it.

    The cache is left with a view of it, in the order of axes that transformers' own code expects.
    """
    key: Any = step.layer
    layers = getattr(cache, "layers", ())
    layer: Any = layers[key.layer] if key.layer < len(layers) else None
    if type(layer) is not LinearAttentionLayer or cache.offloading:
        return None
    if getattr(layer, "record_past", True) or not hasattr(layer, "cumulative_length_linear"):
        return None
    table: Any = layer.conv_states if key.is_convolution else layer.recurrent_states
    # A tensor made in inference mode could not be written to outside it.
    with torch.inference_mode(False):
        if not layer.has_previous_state[0]:
            state = torch.zeros(sequences, *step.state_shape, dtype=torch.float32, device="cpu")
        elif table[0].requires_grad or table[0].dtype != torch.float32:
            return None
        else:
            state = (table[0].mT if key.is_transposed else table[0]).contiguous()
        if state.shape != (sequences, *step.state_shape):
            return None
        table[0] = state.mT if key.is_transposed else state
    return state


def note_tokens(cache: Any, step: Recurrent, tokens: int) -> None:
    """Tells the cache that a step's state now holds so many more tokens."""
    key: Any = step.layer
    layer = cache.layers[key.layer]
    if not key.is_convolution:
        layer.is_recurrent_states_initialized[0] = True
        return
    layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
    layer.conv_kernel_size[0] = step.state_shape[0]
    layer.device, layer.dtype = layer.conv_states[0].device, torch.float32
    layer.cumulative_length_linear.add_(tokens)
