"""Our dtypes as gfloat knows them, and rounding by gfloat."""

import gfloat
import numpy as np
from gfloat import Domain, FormatInfo, RoundMode, formats

import fewbits as fb

MODES = {
    "nearest_even": RoundMode.TiesToEven,
    "nearest_away": RoundMode.TiesToAway,
    "toward_zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
}


def _info(exponent, mantissa, bias, *, infinity=False, high_nans=0, negative_zero=True):
    return FormatInfo(
        name="own",
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=bias,
        is_signed=True,
        domain=Domain.Extended if infinity else Domain.Finite,
        has_nz=negative_zero,
        num_high_nans=2**mantissa - 1 if infinity else high_nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


SMALL_FLOATS = {
    fb.float16: formats.format_info_binary16,
    fb.bfloat16: formats.format_info_bfloat16,
    fb.float8_e4m3fn: formats.format_info_ocp_e4m3,
    fb.float8_e5m2: formats.format_info_ocp_e5m2,
    fb.float8_e8m0fnu: formats.format_info_ocp_e8m0,
    fb.float8_e4m3fnuz: _info(4, 3, 8, negative_zero=False),
    fb.float8_e5m2fnuz: _info(5, 2, 16, negative_zero=False),
    fb.float6_e2m3fn: formats.format_info_ocp_e2m3,
    fb.float6_e3m2fn: formats.format_info_ocp_e3m2,
    fb.float4_e2m1fn: formats.format_info_ocp_e2m1,
    fb.float_dtype(3, 4): _info(3, 4, 3, infinity=True),
    fb.float_dtype(2, 2): _info(2, 2, 1, infinity=True),
    fb.float_dtype(6, 5, bias=20): _info(6, 5, 20, infinity=True),
    fb.float_dtype(4, 2, infinity=False): _info(4, 2, 7, high_nans=1),
    fb.float_dtype(2, 0, infinity=False, nan=False): _info(2, 0, 1),
}
FLOATS = SMALL_FLOATS | {
    fb.tf32: _info(8, 10, 127, infinity=True),
    fb.float32: formats.format_info_binary32,
}


def finite_values(dtype):
    with np.errstate(all="ignore"):
        values = gfloat.decode_ndarray(FLOATS[dtype], np.arange(2**dtype.bits))
    return np.unique(values[np.isfinite(values)])


def probes(dtype, carrier):
    """Every value and every midpoint, those past the ends too, each with its two neighbours."""
    values = finite_values(dtype)
    beyond = dtype.max + dtype.spacing(dtype.max) * np.array([1.0, 3.0])
    grid = np.concatenate([-beyond[::-1] if dtype.min < 0 else [], values, beyond])
    with np.errstate(over="ignore"):
        points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2]).astype(carrier)
    points = points[np.isfinite(points)]
    around = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return around if dtype.min < 0 else around[around >= dtype.min]


def rounded(dtype, x, mode="nearest_even", saturate=None):
    if saturate is None:
        saturate = FLOATS[dtype].num_infs == 0
    with np.errstate(all="ignore"):
        return gfloat.round_ndarray(FLOATS[dtype], np.asarray(x, float), MODES[mode], saturate)
