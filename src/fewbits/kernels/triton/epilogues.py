"""Finishes a product: its bias, its activation, and the way in which it joins the output.

THEN is an `Epilogue` of ops/triton_linear.py, or None to store the result as it is.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import load_floats, narrow, widen
from fewbits.kernels.triton.launch import await_inputs


@triton.jit
def _activated(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Applies one of the activations that runtime/steps.py names."""
    if NAME == "silu":
        return x * tl.sigmoid(x)
    elif NAME == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif NAME == "gelu_tanh":  # The factor is 2 * sqrt(2 / pi).
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "quick_gelu":
        return x * tl.sigmoid(1.702 * x)
    elif NAME == "relu":
        return tl.where(x < 0, 0.0, x)
    elif NAME == "relu_squared":
        return tl.where(x < 0, 0.0, x * x)
    elif NAME == "sigmoid":
        return tl.sigmoid(x)
    elif NAME == "tanh":
        return 2 * tl.sigmoid(2 * x) - 1
    else:
        tl.static_assert(NAME == "none")
        return x


@triton.jit
def finish(
    out: tl.tensor, bias: tl.tensor, sums: tl.tensor, outputs: tl.tensor, mask: tl.tensor,
    THEN: tl.constexpr,
) -> None:  # fmt: skip
    """Adds any bias, applies the epilogue, and stores the result in the dtype of `out`."""
    if bias is not None:
        sums += widen(tl.load(bias + outputs))
    if THEN is not None:
        ACTIVATION: tl.constexpr = THEN.activation
        if THEN.kind == "add":
            sums = widen(load_floats(out, mask)) + THEN.scale * sums
        elif THEN.kind == "gate":
            sums *= _activated(widen(load_floats(out, mask)), ACTIVATION)
        else:
            sums = _activated(sums, ACTIVATION)
    tl.store(out, narrow(sums, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["height"])
def epilogue(
    partials: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    THEN: tl.constexpr,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Adds split-K partial sums in a fixed order, applies any scales, and finishes them."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    sums, mask = tl.zeros((SIZE,), tl.float32), outputs < width
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + (split * height + row) * width + outputs, mask, 0).to(tl.float32)
    if row_scales is not None:
        sums *= tl.load(row_scales + row) * tl.load(output_scales + outputs, mask)
    finish(out + row * stride + outputs, bias, sums, tl.minimum(outputs, width - 1), mask, THEN)
