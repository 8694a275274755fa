import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import SMALL_FLOATS, finite_values

import fewbits as fb
from fewbits.numeric.dtypes import BUILT_IN
from fewbits.numeric.promotion import holds

TORCH = [
    torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16,
    torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64,
    torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]  # fmt: skip


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_wherever_torch_has_an_answer_ours_is_the_same(default):
    operands = [True, 3, 2.5, *(torch.empty(shape, dtype=d) for d in TORCH for shape in [(), (2,)])]
    torch.set_default_dtype(default)
    try:
        answered = 0
        for a, b in itertools.product(operands, repeat=2):
            try:
                expected = fb.as_dtype(torch.result_type(a, b))
            except RuntimeError:
                continue
            answered += 1
            assert fb.result_type(a, b) == expected, (a, b)
            if getattr(a, "ndim", 0) and getattr(b, "ndim", 0):
                assert fb.promote_types(a.dtype, b.dtype) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert answered > 600


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ("e4m3 e5m2", "float16"),
        ("e4m3 bf16", "bf16"),
        ("int4 uint4", "int5"),
        ("int3 uint2", "int3"),
        ("uint7 int8", "int8"),
        ("uint8 int2", "int16"),
        ("int64 fp4", "fp4"),
        ("bool uint2", "uint2"),
        ("fp4 e2m3", "e2m3"),
        ("e2m3 e3m2", "e4m3"),
        ("e5m2 float8_e5m2fnuz", "float16"),
        ("e8m0 e4m3", "bf16"),
        ("e8m0 fp16", "fp32"),
        ("fp16 bf16", "fp32"),
        ("fp16 bf16 tf32", "tf32"),
        ("tf32 fp32", "fp32"),
        ("e4m3 e5m2 bf16", "bf16"),
        ("nf4 nf4", "fp32"),
        ("iq4 fp16", "fp32"),
        ("float8_e3m4 fp4", "float8_e3m4"),
        ("float8_e3m4 e4m3", "float16"),
    ],
)
def test_narrow_types(operands, expected):
    assert fb.result_type(*operands.split()) == fb.as_dtype(expected)


@given(st.lists(st.sampled_from([*BUILT_IN.values(), *SMALL_FLOATS]), min_size=2, max_size=4))
def test_order_does_not_matter(operands):
    assert len({fb.result_type(*order) for order in itertools.permutations(operands)}) == 1


def test_holds_agrees_with_gfloats_values():
    def values(dtype):
        info = SMALL_FLOATS[dtype]
        specials = ["inf"] * bool(info.num_infs) + ["nan"] * bool(info.num_nans)
        return {*finite_values(dtype).tolist(), *specials}

    every = {dtype: values(dtype) for dtype in SMALL_FLOATS}
    every |= {
        d: set(range(d.min, d.max + 1)) for d in (fb.int2, fb.int4, fb.uint5, fb.int8, fb.int16)
    }
    for wide, narrow in itertools.product(every, repeat=2):
        assert holds(wide, narrow) == (every[narrow] <= every[wide]), (wide, narrow)


def test_kinds_of_operand():
    e4m3, int4 = fb.cast([1.0], "e4m3"), fb.cast([1], "int4")
    assert fb.result_type(e4m3, 10, math.pi, torch.tensor(1.0).double()) == fb.float8_e4m3fn
    assert fb.result_type(int4, 100, torch.tensor(100), np.int64(3)) == fb.int4
    assert fb.result_type(int4, 0.5) == fb.float32
    assert fb.result_type(int4, e4m3[0], 0.5) == fb.float8_e4m3fn
    assert fb.result_type(e4m3, np.ones(2, np.float16)) == fb.float16
    assert fb.result_type(e4m3, fb.quantize(torch.ones(2).bfloat16(), "int4")) == fb.bfloat16
