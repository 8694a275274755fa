import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import fewbits as fb

ML_FLOATS = [
    "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz",
    "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "float8_e3m4",
    "float8_e4m3", "float8_e4m3b11fnuz",
]  # fmt: skip


@pytest.mark.parametrize("name", [*ML_FLOATS, "float16", "float32", "float64"])
def test_float_facts_match_ml_dtypes(name):
    theirs = getattr(ml_dtypes, name, None) or getattr(np, name)
    info, dtype = ml_dtypes.finfo(theirs), fb.as_dtype(theirs)
    assert dtype.name == name
    assert dtype.is_floating_point
    assert (dtype.bits, dtype.exponent_bits, dtype.mantissa_bits) == (
        info.bits,
        info.nexp,
        info.nmant,
    )
    for fact in "min", "max", "eps", "smallest_normal", "smallest_subnormal":
        assert getattr(dtype, fact) == float(getattr(info, fact)), fact


@pytest.mark.parametrize("name", ML_FLOATS[1:])
def test_every_code_has_ml_dtypes_value(name):
    dtype = fb.as_dtype(name)
    codes = np.arange(2**dtype.bits, dtype=np.uint8)
    np.testing.assert_array_equal(dtype.values, codes.view(getattr(ml_dtypes, name)).astype(float))


@pytest.mark.parametrize("name", ["int2", "int4", "uint2", "uint4", "int8", "uint8", "int64"])
def test_integer_ranges_match_ml_dtypes(name):
    info, dtype = ml_dtypes.iinfo(getattr(ml_dtypes, name, name)), getattr(fb, name)
    assert (dtype.min, dtype.max, dtype.bits) == (info.min, info.max, info.bits)
    assert not dtype.is_floating_point


def test_spacing():
    assert fb.bfloat16.spacing(1.0) == 2**-7
    assert fb.float16.spacing(1.0) == fb.tf32.spacing(1.0) == 2**-10
    for x in 0.0, 1e-7, 0.3, 1.999, 2.0, 1000.0:
        assert fb.float16.spacing(-x) == float(np.spacing(np.float16(x)))
    assert math.isnan(fb.float16.spacing(math.inf))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (" BF16 ", fb.bfloat16),
        ("Half", fb.float16),
        ("FP8", fb.float8_e4m3fn),
        ("fp8_e5m2", fb.float8_e5m2),
        ("fp4", fb.float4_e2m1fn),
        (torch.float8_e4m3fn, fb.float8_e4m3fn),
        (torch.bool, fb.bool),
        (np.dtype("int16"), fb.int16),
        (torch.zeros(1, dtype=torch.uint8), fb.uint8),
        (np.zeros(1, dtype=ml_dtypes.int4), fb.int4),
    ],
)
def test_as_dtype(given, dtype):
    assert fb.as_dtype(given) == dtype


def test_as_dtype_of_a_packed_tensor_is_its_storage():
    assert fb.as_dtype(fb.quantize(torch.ones(2, 2), "nf4")) == fb.nf4


def test_wrong_names_are_explained():
    with pytest.raises(ValueError, match="did you mean 'bfloat16'"):
        fb.as_dtype("bflaot16")
    with pytest.raises(ValueError, match="has scaling"):
        fb.as_dtype("int4:g32")


@pytest.mark.parametrize(
    "dtype",
    [
        fb.nf4,
        fb.tf32,
        fb.float_dtype(3, 4),
        fb.float_dtype(2, 2, infinity=False),
        fb.float_dtype(4, 3, infinity=False, nan=False),
        fb.float_dtype(6, 9, bias=20),
        fb.codebook_dtype([0.1, -3, 2]),
    ],
    ids=str,
)
def test_a_dtype_is_a_frozen_value(dtype):
    assert fb.as_dtype(dtype.name) == pickle.loads(pickle.dumps(dtype)) == dtype
    assert eval(repr(dtype), {"fewbits": fb}) == dtype
    with pytest.raises(AttributeError):
        dtype.bits = 3


def test_own_float_with_standard_fields_is_the_standard_one():
    assert fb.float_dtype(5, 10) == fb.float16
    assert hash(fb.float_dtype(5, 2)) == hash(fb.float8_e5m2)


@pytest.mark.parametrize("values", [[1.0], [1.0, 1.0], [0.0, math.nan], range(257)])
def test_bad_codebooks(values):
    with pytest.raises(ValueError, match="codebook"):
        fb.codebook_dtype(values)
