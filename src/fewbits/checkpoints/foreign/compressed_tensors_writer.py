"""Writes compressed-tensors: each module's stored tensors, and the config that describes them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fewbits.checkpoints.foreign import vllm
from fewbits.checkpoints.foreign.compressed_tensors import METHOD, PRESET_LAYOUTS
from fewbits.contents.bits import pack_stream
from fewbits.contents.fields import Array, Fields, numpy_dtype, to_unsigned
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format


def holds(format: Format, cols: int) -> bool:
    """Tells whether compressed-tensors can store this format, in rows of `cols` elements."""
    rows, group = format.block
    if rows == 1 and group and cols % group:
        return False
    has_wide_scales = format.scale_dtype is not None and format.scale_dtype.bits >= 16
    if isinstance(format.dtype, IntDType):
        is_shared = rows != 1 and (format.asymmetric or group is not None)
        holds_negatives = format.dtype.signed or format.asymmetric
        fits = format.dtype.bits <= 8 and holds_negatives and not (is_shared or format.offset)
        return fits and has_wide_scales
    is_fp8 = format.dtype == dtypes.float8_e4m3fn and has_wide_scales
    return is_fp8 or str(format) in PRESET_LAYOUTS


def write(fields: Fields, compute: Format | None) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns a module's stored tensors, and its scheme for the config without the targets."""
    fields = fields.signed()
    compute = compute if compute and carries(fields.format, compute) else None
    # vLLM has no scheme for integers with one scale. With quantized inputs, it also requantizes the
    # layers that it fuses, to the largest of their scales.
    needs_row_scales = compute or not fields.format.dtype.is_floating_point
    if fields.format.granularity == "tensor" and needs_row_scales:
        fields = fields.by_rows()
    format, bits = fields.format, fields.format.dtype.bits
    assert format.scale_dtype is not None
    scale = fields.scale.astype(numpy_dtype(format.scale_dtype.name))
    is_exponent = format.scale_dtype == dtypes.float8_e8m0fnu
    scale = scale.view(np.uint8) if is_exponent else scale
    stored = {"weight_scale": scale.reshape(1) if format.granularity == "tensor" else scale}
    scheme: dict[str, Any] = {"weights": arguments(format)}
    if compute:
        scheme["input_activations"] = arguments(compute) | {"dynamic": True}
        if compute.granularity == "channel":
            scheme["input_activations"]["strategy"] = "token"

    if bits == 4 and not isinstance(format.dtype, IntDType):
        layout = PRESET_LAYOUTS[str(format)]
        stored["weight_packed"] = fields.codes[:, ::2] | fields.codes[:, 1::2] << 4
        if fields.outer_scale is not None:
            stored["weight_global_scale"] = np.array([1 / fields.outer_scale], np.float32)
    elif not isinstance(format.dtype, IntDType):
        layout = PRESET_LAYOUTS.get(str(format), "float-quantized")
        stored["weight"] = fields.codes.view(numpy_dtype("float8_e4m3fn"))
    elif "input_activations" in scheme:
        layout, stored["weight"] = "int-quantized", fields.codes
    else:
        layout = "pack-quantized"
        stored["weight_packed"] = _in_words(fields.codes, bits)
        stored["weight_shape"] = np.array(fields.codes.shape, np.int64)
        if fields.zero_point is not None:
            stored["weight_zero_point"] = _in_words(fields.zero_point.T, bits).T
    return stored, scheme | {"format": layout}


def _in_words(values: Array, bits: int) -> Array:
    return pack_stream(to_unsigned(values, bits), bits, word_bytes=4).view(np.int32)


def split_rows(fields: Fields, count: int) -> list[Fields]:
    """Cuts a matrix into `count` of equal height, such as a stack of experts into their layers."""
    if fields.format.granularity == "tensor":
        fields = fields.by_rows()
    pieces = zip(*(np.split(values, count) for values in fields.arrays.values()), strict=True)
    return [replace(fields, **dict(zip(fields.arrays, each, strict=True))) for each in pieces]


def carries(format: Format, compute: Format) -> bool:
    """Tells whether the config can ask for inputs in `compute` with weights in `format`."""
    wanted = vllm.input_format(format)
    is_wide = compute.scale_dtype is not None and compute.scale_dtype.bits >= 16
    return bool(wanted and is_wide and replace(compute, scale_dtype=wanted.scale_dtype) == wanted)


def arguments(format: Format) -> dict[str, Any]:
    """Returns a format as compressed-tensors' QuantizationArgs."""
    (rows, group), scale = format.block, format.scale_dtype
    config: dict[str, Any] = {
        "num_bits": format.dtype.bits,
        "type": "int" if isinstance(format.dtype, IntDType) else "float",
        "symmetric": not format.asymmetric,
        "strategy": format.granularity,
        "dynamic": False,
    }
    if group and rows == 1:
        strategy = "tensor_group" if format.double_quant else "group"
        config |= {"strategy": strategy, "group_size": group}
    elif group:
        config |= {"strategy": "block", "block_structure": [rows, group]}
    if scale and scale.bits == 8:
        config["scale_dtype"] = "torch.float8_e4m3fn" if scale.signed else "torch.uint8"
    return config


def settings_of(
    schemes: Mapping[str, dict[str, Any]], ignored: list[str], may_target_class: bool
) -> dict[str, Any]:
    """Returns the quantization_config for these targets: modules' names, or patterns.

    `may_target_class` says whether vLLM would find exactly these modules under the name "Linear".
    """
    groups: dict[str, dict[str, Any]] = {}
    for module, scheme in schemes.items():
        groups.setdefault(repr(scheme), {"targets": [], **scheme})["targets"].append(module)
    listed, layouts = [*groups.values()], {scheme["format"] for scheme in schemes.values()}
    if len(listed) == 1 and may_target_class:
        listed[0]["targets"] = ["Linear"]
    return {
        "quant_method": METHOD,
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(listed)},
        "ignore": ignored,
    }
