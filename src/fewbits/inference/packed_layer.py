"""One layer of a KV cache, whose keys and values are held in a narrow format."""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from fewbits.errors import InputError
from fewbits.inference import packed_attention
from fewbits.kernels import _core
from fewbits.kernels.ops.cache import CacheCodec, cache_codec
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format, as_format
from fewbits.runtime.steps import Attend
from fewbits.tensors.core.gradients import straight_through

ATTENTION_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
FLOAT32 = as_format(dtypes.float32)
REWIND = 64  # A layer keeps this many tokens from before its window, so that it can be cropped.
Shape = tuple[int, int, int]  # sequences, heads, and the dimensions of a head
Stored = tuple[torch.Tensor, torch.Tensor]  # codes and scales


def capacity(format: Format, tokens: int, window: int | None = None, at_once: int = 1) -> int:
    """Returns the number of tokens to allocate, so that the cache is not copied at every step.

    A quantized cache is chosen to save memory, so it has at most a 32nd to spare. A sliding window
    needs room only for itself and for the tokens that are appended at once.
    """
    room = tokens + (tokens // 4 + 64 if format == FLOAT32 else tokens // 32)
    return room if window is None else min(room, window - 1 + max(at_once, REWIND))


class PackedLayer(CacheLayerMixin):
    """Encoded keys and values, as [keys or values, sequence, head, capacity, bytes].

    A sequence's token t is in row t % capacity, so a layer with a sliding window overwrites the
    tokens that have left it.

    Latent attention gives it keys and values of different sizes. A layer then has one part, whose
    rows hold the `joined` dimensions of the values and then those of the keys.
    """

    is_croppable = True
    codec: CacheCodec
    joined = 0
    is_automatic = False  # whether it turns to float32 when a user asks for its keys or values

    def __init__(self, format: Format, sliding_window: int | None = None) -> None:
        self.format, self.sliding_window = format, sliding_window
        self.record_past = False  # whether it keeps every token in spite of its window
        # Tokens before the first kept were dropped, as may be any that the rows lack room for.
        self.length = self._first_kept = 0
        # For keys (0) and values (1): a token, and those from it on with their gradients attached.
        self.recorded: dict[int, tuple[int, torch.Tensor]] = {}
        self._hold(None)

    @classmethod
    def replacing(cls, layer: Any, format: Format) -> "PackedLayer":
        """Returns an empty layer with the same window as one of transformers' own."""
        packed = cls(format, getattr(layer, "sliding_window", None))
        packed.record_past = getattr(layer, "record_past", False)
        return packed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": None, "recorded": {}}

    is_initialized = property(lambda self: self.stored is not None)
    is_sliding = property(lambda self: self.sliding_window is not None)

    @property
    def _is_plain(self) -> bool:
        """Whether it holds just what transformers' own layer would, and so can be edited alike."""
        return self.format == FLOAT32 and not self.is_sliding

    def _open_for_edits(self) -> None:
        """A user who chose no format must be able to write to the tensors that a cache shows."""
        if self.is_automatic and not (
            self._is_plain or self.is_sliding or packed_attention.IN_MODEL.get()
        ):
            self.format = FLOAT32
            if self.stored is not None:
                with torch.inference_mode(False):
                    rows = self.codec.decode(*self.stored)
                    self.codec = cache_codec(FLOAT32, self.codec.dims)
                    self._hold(self.codec.encode(rows))

    def _get(self, which: int) -> torch.Tensor | None:
        self._open_for_edits()
        if self.stored is None:
            return None
        if self._is_plain and not self.joined:
            return self.stored[0][which, :, :, : self.length].view(torch.float32)
        return self.decode(which, self.length)

    def _set(self, name: str, value: torch.Tensor | None) -> None:
        """Turns this layer into one of transformers' own, which takes any tensor."""
        self._open_for_edits()
        if not self._is_plain:
            raise AttributeError(
                "a packed layer's keys and values cannot be assigned; use the cache's crop and "
                "reorder_cache, or copy it with DynamicCache(cache) and edit that"
            )
        plain = DynamicLayer()
        if self.stored is not None:
            plain.update(self.keys, self.values)
        setattr(plain, name, value)
        self.__dict__, self.__class__ = vars(plain), DynamicLayer  # type: ignore[assignment]

    keys = property(lambda self: self._get(0), lambda self, x: self._set("keys", x))
    values = property(lambda self: self._get(1), lambda self, x: self._set("values", x))

    def _hold(self, stored: Stored | None) -> None:
        self.stored, self._capacity = stored, 0
        self._native: _core.Page | None = None
        self._shape: Shape | None = None
        if stored is not None:
            _, sequences, heads, self._capacity, _ = stored[0].shape
            self._shape = sequences, heads, self.codec.dims

    @property
    def native(self) -> _core.Page:
        """The layer's memory, as the core takes it."""
        if self._native is None:
            assert self.stored is not None
            self._native = self.codec.lend(*self.stored)
        return self._native

    @property
    def _oldest(self) -> int:
        return max(self._first_kept, self.length - self._capacity)

    def _rows(self, part: torch.Tensor, first: int, end: int) -> Any:
        """Returns the index of some tokens' rows in stored codes or scales."""
        if end <= (room := part.shape[3]):
            return ..., slice(first, end), slice(None)
        return ..., torch.arange(first, end, device=part.device) % room, slice(None)

    def decode(self, which: int, count: int) -> torch.Tensor:
        """Returns the last `count` keys (0) or values (1). Any that it does not hold are zeros."""
        assert self.stored is not None
        first, end = self.length - count, self.length
        at = 0 if self.joined else which
        parts = (part[at : at + 1][self._rows(part, first, end)][0] for part in self.stored)
        values = self.codec.decode(*parts)
        if first < self._oldest:
            values[:, :, : self._oldest - first] = 0
        return values.tensor_split([self.joined], -1)[1 - which] if self.joined else values

    def reserve(self, shape: Shape, tokens: int, at_once: int, device: torch.device) -> None:
        """Makes room for `tokens` more tokens in each sequence, which come `at_once` at a time."""
        needed, window = self.length + tokens, None if self.record_past else self.sliding_window
        if shape == self._shape:
            if window is None and needed <= self._capacity:
                return
            # A long prompt needs more rows than the window, which the next token gives back.
            most = window and window - 1 + max(at_once, REWIND)
            if most and min(needed, most) <= self._capacity <= most:
                return
        elif self._shape is not None:
            raise InputError(
                "this cache holds {} sequences with {} heads of {}, not {} with {} of {}; "
                "use a new one".format(*self._shape, *shape)
            )
        self.codec = cache_codec(self.format, shape[2])
        room = capacity(self.format, needed, window, at_once)
        first = self._first_kept = max(self._oldest, self.length - room)
        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            grown = self.codec.empty((1 if self.joined else 2, *shape[:2], room), device)
            for new, old in zip(grown, self.stored or (), strict=False):
                new[self._rows(new, first, self.length)] = old[self._rows(old, first, self.length)]
        self._hold(grown)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        sequences, heads, tokens, dims = key_states.shape
        if value_states.shape[:3] != key_states.shape[:3]:
            raise InputError("a fewbits cache needs a value for each key")
        if self.joined or value_states.shape[3] != dims:
            self.joined = value_states.shape[3]
        self.reserve((sequences, heads, dims + self.joined), tokens, tokens, key_states.device)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.lazy_initialization(key_states, value_states)
        assert self.stored is not None
        tokens = key_states.shape[2]
        count = self.get_mask_sizes(tokens)[0]
        if not self.joined and packed_attention.reads_in_place(self, key_states, value_states):
            return packed_attention.append(self, key_states, value_states, count)

        both = key_states, value_states
        rows = torch.cat(both[::-1], -1)[None] if self.joined else torch.stack(both)
        encoded = self.codec.encode(rows)
        for part, new in zip(self.stored, encoded, strict=True):
            part[self._rows(part, self.length, self.length + tokens)] = new
        self.length += tokens

        def with_past(which: int, new: torch.Tensor) -> torch.Tensor:
            held = self.decode(which, count).to(new.dtype)
            first, parts = self.length - count, [self.recorded.get(which)]
            if new.requires_grad:
                latest = straight_through(new, lambda _: held[:, :, count - tokens :].clone())
                parts.append((self.length - tokens, latest))
            if not (any(parts) and torch.is_grad_enabled()):
                return held
            for start, part in filter(None, parts):
                part, at = part[:, :, max(0, first - start) :], max(0, start - first)
                held = held.slice_scatter(part.to(held.dtype), 2, at, at + part.shape[2])
            self.recorded[which] = first, held
            return held

        return with_past(0, key_states), with_past(1, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = max(0, self.length + 1 - self.sliding_window) if self.sliding_window else 0
        return self.length - first + query_length, first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.recorded = {}
        self.length = self._first_kept = 0
        self._hold(None)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InputError("crop takes the tokens to remove as a negative number")
        length, oldest = max(0, self.length + int(tokens_to_remove)), self._oldest
        if length and oldest > max(0, length + 1 - (self.sliding_window or length + 1)):
            raise InputError(
                f"this cache has dropped the tokens before {oldest}, which left its window; "
                "to crop that far, pass the model a fewbits.KVCache, which keeps every token"
            )
        self.length, self._first_kept = length, min(oldest, length)
        for which, (first, part) in self.recorded.items():
            self.recorded[which] = first, part[:, :, : max(0, length - first)]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.stored is not None:
            with torch.inference_mode(False):
                chosen = torch.as_tensor(indices, device=self.stored[0].device)
                codes, scales = (part[:, chosen].contiguous() for part in self.stored)
                self._hold((codes, scales))
            self.recorded = {k: (first, x[chosen]) for k, (first, x) in self.recorded.items()}

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.stored is not None:
            sequences = torch.arange(self.stored[0].shape[1])
            self.batch_select_indices(sequences.repeat_interleave(repeats))

    def offload(self) -> NoReturn:
        raise NotImplementedError("a fewbits cache cannot be offloaded")


def attach(cache: Any, step: Attend) -> PackedLayer | None:
    """Returns a cache's layer, packing it first if it is empty; or None if no kernel reads it."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return None
    layers: list[Any] = cache.layers
    key: Any = step.layer
    index, rotated = key.layer, key.rotated
    while len(layers) <= index and cache.layer_class_to_replicate:
        layers.append(cache.layer_class_to_replicate())
    layer: Any = layers[index] if index < len(layers) else None
    if type(layer) in ATTENTION_LAYERS and not layer.get_seq_length():
        layer = layers[index] = PackedLayer.replacing(layer, FLOAT32)
    if type(layer) is not PackedLayer or not packed_attention.has_kernel(layer.format):
        return None
    if layer.recorded and torch.is_grad_enabled():
        return None
    if layer.joined != rotated:
        if layer.is_initialized:
            return None
        layer.joined = rotated
    if layer.sliding_window not in (None, step.window):
        # A config can name a window that its architecture ignores.
        if layer.length:
            return None
        layer.sliding_window = None
    return layer
