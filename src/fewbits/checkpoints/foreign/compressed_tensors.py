"""compressed-tensors, which vLLM and transformers load: integers, FP8, MXFP8, MXFP4 and NVFP4."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Required, TypedDict

import numpy as np

from fewbits.checkpoints.claims import FLOATS, Entry, Header, Settings, grouped
from fewbits.checkpoints.foreign.gptq import column_order
from fewbits.contents.bits import gathered, unpack_stream
from fewbits.contents.fields import Array, Fields, numpy_dtype, to_signed
from fewbits.contents.listing import Fetch, Listed, Part, positive
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.parts import ceil_div

METHOD = "compressed-tensors"
PRESET_LAYOUTS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_LAYOUTS = {
    *PRESET_LAYOUTS.values(), "pack-quantized", "int-quantized", "float-quantized",
    "naive-quantized", "mixed-precision", "dense",
}  # fmt: skip
_SCALES = *FLOATS, "float8_e4m3fn", "uint8"  # A uint8 scale is an E8M0 exponent.


class _Arguments(TypedDict, total=False):
    num_bits: int
    group_size: int | None
    strategy: str | None
    block_structure: tuple[int, int] | str | None


class _Scheme(TypedDict, total=False):
    targets: Required[list[str]]
    format: str | None
    weights: _Arguments | None
    input_activations: _Arguments | None
    output_activations: _Arguments | None


SETTINGS = {
    "format": str | None,
    "sparsity_config": dict | None,
    "config_groups": dict[str, _Scheme] | None,
}


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    """Claims and lists the quantized layers of a compressed-tensors or vLLM FP8 checkpoint."""
    groups = settings.get("config_groups") or {}
    _require_known_layouts(settings, groups)
    _require_nothing_unapplied(settings, groups)
    targets = {target: group for group in groups.values() for target in group["targets"]}
    if settings.get("quant_method") == "fp8":
        targets = {"Linear": _fp8_scheme(settings)}
    for module in header.stems(".weight_scale"):
        yield from _layer(header, _scheme(targets, module), module)


def _require_known_layouts(settings: Settings, groups: Mapping[str, Settings]) -> None:
    layouts = [each.get("format") for each in (settings, *groups.values())]
    unknown = [layout for layout in layouts if layout is not None and layout not in _LAYOUTS]
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        unknown.append(sparse)
    if unknown:
        raise InputError(f"fewbits does not read compressed-tensors' {unknown[0]} layout")


def _require_nothing_unapplied(settings: Settings, groups: Mapping[str, Settings]) -> None:
    """Raises if the config asks for a step that fewbits would leave out."""
    for key in "transform_config", "moe_sparsity_config":
        if settings.get(key):
            raise InputError(f"fewbits does not apply compressed-tensors' {key}")
    for name, group in groups.items():
        # fewbits quantizes activations only as the inputs of a quantized weight.
        inputs = () if group.get("weights") else ("input_activations",)
        for key in "output_activations", *inputs:
            # Static scales are stored tensors, which loading reports as unused.
            if (group.get(key) or {}).get("dynamic") is True:
                raise InputError(f"fewbits does not quantize the {key} of its {name}")


def _fp8_scheme(settings: Settings) -> Settings:
    """Translates vLLM's FP8 config, whose tensors are the same, into a scheme."""
    block, scheme = settings.get("weight_block_size"), settings.get("activation_scheme")
    inputs = {"type": "float", "dynamic": scheme == "dynamic", "strategy": "token"}
    if block:
        inputs |= {"strategy": "group", "group_size": block[1]}
    return {"weights": {"block_structure": block}, "input_activations": scheme and inputs}


def _scheme(targets: Mapping[str, Settings], module: str) -> Settings:
    """Finds a module's scheme by its name, else by the sorted patterns, else by its class."""
    patterns = (t for t in sorted(targets) if t.startswith("re:") and _matches(t[3:], module))
    kinds = ["Embedding", "Linear"] if "embed" in module else ["Linear"]
    found = module if module in targets else next(patterns, None)
    return targets.get(found or next((kind for kind in kinds if kind in targets), ""), {})


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern, module))
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"its target {pattern!r:.60} is no regular expression: {error}") from None


def _layer(header: Header, scheme: Settings, module: str) -> Iterator[Listed]:
    """Claims one layer's tensors, and lists its weight and any g_idx."""
    name, arguments = f"{module}.weight", scheme.get("weights") or {}
    index = f"{name}_g_idx"
    if has_index := index in header.left:
        entry = header.take(index, ["int32", "int64"], (None,))
        yield Listed(index, entry.shape, entry.dtype, header.taken_bytes())
    scale = header.take(f"{name}_scale", _SCALES)
    codes_key = f"{name}_packed" if f"{name}_packed" in header.left else name
    kinds = ["int32", "uint8"] if codes_key != name else ["int8", "float8_e4m3fn"]
    if codes_key in header.left and header.left[codes_key].dtype in FLOATS:
        raise InputError(f"{name} has scales but no codes; save it with save_compressed=True")
    codes = header.take(codes_key, kinds, (None, None))
    dtype, (rows, cols) = _dtype_and_shape(header, name, codes, scale, arguments)
    if has_index and entry.shape != (cols,):
        raise InputError(f"{index} has {entry.shape[0]} entries for {cols} columns")
    format = Format(
        dtype,
        _granularity(name, (rows, cols), scale.shape, arguments),
        scale_dtype="e8m0" if scale.dtype == "uint8" else scale.dtype,
    )
    parts = [Part("scale", str(format.scale_dtype), ".weight_scale")]
    is_integer = isinstance(dtype, IntDType)
    has_zero = f"{name}_zero_point" in header.left or arguments.get("symmetric") is False
    if has_zero:
        header.take(f"{name}_zero_point")
        if is_integer:
            parts.append(Part("zero point", dtype.name, ".weight_zero_point"))
    has_outer = f"{name}_global_scale" in header.left or arguments.get("strategy") == "tensor_group"
    if has_outer:
        if math.prod(header.take(f"{name}_global_scale", FLOATS).shape) != 1:
            raise InputError(f"{name}_global_scale is not one number")
        parts.append(Part("divisor of scales", "float32", ".weight_global_scale"))
    if has_index:
        parts.append(Part("column order", "int32", ".weight_g_idx"))

    def read(fetch: Fetch) -> Fields:
        scales = fetch(f"{name}_scale")
        scales = scales.view(numpy_dtype("float8_e8m0fnu")) if scale.dtype == "uint8" else scales
        scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
        order = column_order(fetch(index), format.block[1] or cols) if has_index else None
        packed = _packed_codes(fetch(codes_key), dtype.bits, cols, order)
        fields = Fields(format, packed, scales, order=order, packed=("codes",), packed_cols=cols)
        if has_zero and not is_integer and fetch(f"{name}_zero_point").astype(np.float32).any():
            raise InputError("it is a float with zero points, which fewbits does not read")
        if has_zero and is_integer:
            zero = fetch(f"{name}_zero_point")
            if zero.dtype == np.int32:
                fields_at = _starts(len(zero), dtype.bits, len(scales))
                zero = unpack_stream(
                    gathered(zero.T, fields_at, dtype.bits), dtype.bits, len(scales)
                )
                zero = to_signed(zero, dtype.bits).T
            if zero.size != scales.size:
                raise InputError(f"it has {zero.size} zero points for {scales.size} scales")
            asymmetric = replace(format, asymmetric=True)
            zero = zero.astype(np.int8).reshape(scales.shape)
            fields = replace(fields, format=asymmetric, zero_point=zero)
        if has_outer:
            divisor = fetch(f"{name}_global_scale").astype(np.float32).item()
            if not 2**-126 < divisor < math.inf:
                raise InputError(f"its weight_global_scale is {divisor}")
            nested = replace(format, double_quant=True)
            fields = replace(fields, format=nested, outer_scale=1 / divisor)
        return fields.signed()

    compute, activations = _activations(scheme.get("input_activations"))
    yield Listed(
        name,
        (rows, cols),
        dtype.name,
        header.taken_bytes(),
        format.granularity,
        tuple(parts),
        compute,
        "int32" if compute == "int8" and is_integer else None,
        activations,
        read,
    )


def _dtype_and_shape(
    header: Header, name: str, codes: Entry, scale: Entry, arguments: Settings
) -> tuple[dtypes.DType, tuple[int, int]]:
    """Returns the dtype of a layer's codes, and the shape of its weight once unpacked."""
    rows, width = codes.shape
    if codes.dtype == "uint8":
        if (bits := arguments.get("num_bits", 4)) != 4:
            raise InputError(f"fewbits reads packed floats of 4 bits, but {name} has {bits}")
        return dtypes.float4_e2m1fn, (rows, 2 * width)
    if codes.dtype != "int32":
        return as_format(codes.dtype).dtype, (rows, width)
    header.take(f"{name}_shape", ["int64", "int32"], (2,))
    if header.peek:
        height, cols = (
            positive(n, f"a size of {name}") for n in header.peek(f"{name}_shape").tolist()
        )
        if height != rows:
            raise InputError(f"{name}_shape says {height} rows, but there are {rows}")
    elif arguments.get("group_size", 0) and arguments["group_size"] > 0:
        cols = scale.shape[-1] * arguments["group_size"]
    else:
        cols = 32 * width // positive(arguments.get("num_bits"), "num_bits")
    bits = arguments.get("num_bits") or 32 * width // cols
    if bits not in range(2, 9):
        raise InputError(f"fewbits reads integers of 2 to 8 bits, but {name} has {bits}")
    if width not in (ceil_div(cols * bits, 32), ceil_div(cols, 32 // bits)):
        raise InputError(f"{width} words a row of {name} do not hold {cols} codes of {bits} bits")
    return IntDType(bits), (rows, cols)


def _granularity(
    name: str, shape: tuple[int, int], scales: tuple[int, ...], arguments: Settings
) -> str:
    """Infers the granularity from the config and the shape of the scales."""
    (rows, cols), block = shape, arguments.get("block_structure")
    if math.prod(scales) == 1:
        return "tensor"
    if isinstance(block, str):
        if not re.fullmatch("[0-9]{1,9}x[0-9]{1,9}", block):
            raise InputError(f"a block size cannot be {block!r:.60}")
        block = [*map(int, block.split("x"))]
    if block or scales[0] != rows:
        height, width = (positive(size, "a block size") for size in block or (128, 128))
        granularity = f"{height}x{width}"
    else:
        group = max(0, arguments.get("group_size") or 0)
        height, width = 1, group or ceil_div(cols, max(1, math.prod(scales[1:])))
        granularity = f"g{group}" if group else grouped(width, cols)
    if (*scales, 1)[:2] != (ceil_div(rows, height), ceil_div(cols, width)) or len(scales) > 2:
        raise InputError(f"{name} has shape {list(shape)}, which {list(scales)} scales do not fit")
    return granularity


def _packed_codes(stored: Array, bits: int, cols: int, order: Array | None) -> Array:
    """Returns the codes in the packed layout. Those in words have half their range added."""
    if stored.dtype == np.int32:
        starts, flip = _starts(stored.shape[1], bits, cols), 1 << bits - 1
        return gathered(stored, starts if order is None else starts[order], bits, flip)
    return stored.view(np.uint8) if order is None else gathered(stored, order * bits, bits)


def _starts(words: int, bits: int, count: int) -> Array:
    """Returns the position of each of `count` fields in a row of words."""
    index, in_a_word = np.arange(count), 32 // bits
    if words == ceil_div(count * bits, 32):
        return index * bits
    if words != ceil_div(count, in_a_word):
        raise InputError(f"{words} words do not hold {count} fields of {bits} bits")
    # Older releases let no field straddle two words.
    return index // in_a_word * 32 + index % in_a_word * bits


def _activations(arguments: Settings | None) -> tuple[str | None, Format | None]:
    """Returns the activations' dtype, and their format if their scales are dynamic."""
    if not arguments:
        return None, None
    bits = arguments.get("num_bits", 8)
    floats = {4: "float4_e2m1fn", 8: "float8_e4m3fn"}
    dtype = floats.get(bits, f"float{bits}") if arguments.get("type") == "float" else f"int{bits}"
    granularity = {"token": "token", "tensor": "tensor", "group": f"g{arguments.get('group_size')}"}
    if arguments.get("dynamic") is not True or arguments.get("strategy") not in granularity:
        return dtype, None
    return dtype, Format(
        dtype,
        granularity[arguments["strategy"]],
        asymmetric=not arguments.get("symmetric", True),
        scale_dtype="e8m0" if "uint8" in str(arguments.get("scale_dtype")) else "float32",
    )
