"""Lets transformers' own attention modules read a packed cache without decoding it.

While a quantized model runs, its cache returns keys and values that are decoded only if something
looks at them. The "sdpa" entry of transformers' `AttentionInterface` is wrapped to give those to
the core instead, and passes on every other call. An entry under a name of our own would not do,
because some models choose their masks by comparing that name with "sdpa".
"""

from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import torch
from transformers import AttentionInterface

from fewbits.compat.torch_pytree import tree_map_only
from fewbits.compat.torch_tensors import make_wrapper_subclass, no_torch_function
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.cpu import BACKENDS, CpuBackend
from fewbits.numeric.formats import Format
from fewbits.runtime.batch import Batch, Context, Span
from fewbits.runtime.program import Core, Program
from fewbits.runtime.steps import HEAD_STEP, Attend, Buffer, Heads, Operand

# A model's attention uses its keys at once. Any other caller may keep them, and gets real tensors.
IN_MODEL = ContextVar("in_model", default=False)
_ASKS_FOR_MORE = "softcap", "s_aux", "position_bias", "output_attentions", "head_mask"


class Undecoded(torch.Tensor):
    """The last keys or values of a cache layer, which any of torch's operators decodes."""

    layer: Any
    which: int
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def decoded(x: Undecoded) -> Any:
            return x.layer.decode(x.which, x.shape[2])

        args, kwargs = tree_map_only(Undecoded, decoded, (args, kwargs or {}))
        return func(*args, **kwargs)


def core_of(backend: CpuBackend) -> Core:
    return Core(backend.kernels, torch.get_num_threads)


def has_kernel(format: Format) -> bool:
    """Tells whether the attention kernel reads a cache of this format."""
    return (format.block[1] or 0) % HEAD_STEP == 0


def reads_in_place(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> bool:
    """Tells whether the core can append these to a layer, and then attend over it."""
    if torch.compiler.is_compiling() or not IN_MODEL.get() or keys.shape[3] % HEAD_STEP:
        return False
    if torch.is_grad_enabled():  # A backward pass would decode them after the cache has changed.
        return False
    is_usual = _is_plain(keys) and _is_plain(values) and has_kernel(layer.format)
    return is_usual and isinstance(cpu_backend(), CpuBackend)


def _is_plain(x: torch.Tensor) -> bool:
    is_float32 = type(x) is torch.Tensor and x.dtype is torch.float32
    return is_float32 and x.is_cpu and not x.requires_grad and 0 not in x.shape


def _by_token(heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2).contiguous()


def _run(program: Program, x: torch.Tensor, y: torch.Tensor, layer: Any, context: Context) -> None:
    """Runs one attention step on two tensors, which are [sequences, tokens, heads, dims]."""
    sequences, tokens = x.shape[:2]
    spans = [Span(tokens, tokens == 1, 0, index) for index in range(sequences)]
    program.run(
        [x.numpy(), y.numpy()], Batch(spans, [(None, [layer.native])], {0: (0, 0)}, {0: context})
    )


def append(
    layer: Any, keys: torch.Tensor, values: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Appends to a layer that has room, and returns its last `count` keys and values."""
    _register()
    sequences, heads, tokens, dims = keys.shape
    program = _appending(cpu_backend().name, heads, dims)
    context = Context([layer.length + tokens] * sequences)
    _run(program, _by_token(keys), _by_token(values), layer, context)
    layer.length += tokens

    def undecoded(which: int) -> torch.Tensor:
        shape = sequences, heads, count, dims
        x = make_wrapper_subclass(Undecoded, shape, dtype=keys.dtype, device=keys.device)
        x.layer, x.which = layer, which
        return x

    return undecoded(0), undecoded(1)


@lru_cache(maxsize=64)
def _appending(isa: str, heads: int, dims: int) -> Program:
    keys, values = (Operand(Buffer(name, heads * dims), 0, dims) for name in ("keys", "values"))
    step = Attend(Heads(0, heads, dims), None, keys, values, None)
    return Program(core_of(BACKENDS[isa]), [step], [keys.buffer, values.buffer])


@lru_cache(maxsize=256)
def _attending(isa: str, heads: Heads, scale: float, is_causal: bool) -> Program:
    queries, result = (Buffer(name, heads.queries * heads.dims) for name in ("queries", "result"))
    step = Attend(heads, Operand(queries, 0, heads.dims), None, None, result)
    return Program(
        core_of(BACKENDS[isa]), [step._replace(scale=scale, is_causal=is_causal)], [queries, result]
    )


def _split_mask(mask: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Turns one of transformers' 4-D masks into the core's boolean mask or its bias."""
    if mask is None:
        return None, None
    if mask.dtype is torch.bool:
        if mask.shape[1] == 1:
            return mask[:, 0], None
        return None, torch.where(mask, 0, -torch.inf).float()
    is_visible = mask == 0
    if mask.shape[1] == 1 and (is_visible | (mask <= torch.finfo(mask.dtype).min)).all():
        return is_visible[:, 0], None
    return None, mask.detach().float()


def context_of(lengths: list[int], mask: torch.Tensor | None) -> Context:
    """Returns the context for one of transformers' masks, which replaces the causal mask."""
    visible, bias = _split_mask(mask)
    if bias is not None:
        visible = bias.new_ones(1, 1, bias.shape[-1], dtype=torch.bool)
    return Context(lengths, strided(visible), True, strided(bias))


def strided(x: torch.Tensor | None) -> Any:
    """Exports a tensor without copying the axes along which it is broadcast."""
    return None if x is None else (x if x.stride(-1) == 1 else x.contiguous()).detach().numpy()


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _attend(
    usual: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    is_ours = type(key) is Undecoded and type(value) is Undecoded and len(args) <= 1
    is_ours = is_ours and key.layer is value.layer and (key.which, value.which) == (0, 1)
    is_plain = is_ours and _is_plain(query) and not kwargs.get("dropout")
    if not is_plain or any(_is_given(kwargs.get(name)) for name in _ASKS_FOR_MORE):
        return usual(module, query, key, value, *args, **kwargs)

    sequences, count, tokens, dims = query.shape
    mask, layer = args[0] if args else kwargs.get("attention_mask"), key.layer
    if mask is None and key.shape[2] < layer.length:  # The cache's window implies the mask.
        if tokens > 1:
            return usual(module, query, key, value, *args, **kwargs)
        mask = torch.ones(1, 1, 1, key.shape[2], dtype=torch.bool, device=query.device)
    if (is_causal := kwargs.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", True)
    scale = dims**-0.5 if kwargs.get("scaling") is None else float(kwargs["scaling"])
    heads = Heads(count, key.shape[1], dims)
    program = _attending(cpu_backend().name, heads, scale, bool(is_causal))
    result = query.new_empty(sequences, tokens, count, dims)
    _run(program, _by_token(query), result, layer, context_of([layer.length] * sequences, mask))
    return result, None


@cache
def _register() -> None:
    AttentionInterface.register("sdpa", partial(_attend, AttentionInterface()["sdpa"]))
