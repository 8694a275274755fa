"""Casting to each dtype, under every rounding mode."""

import math
from fractions import Fraction

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import FLOATS, MODES, SMALL_FLOATS, finite_values, probes, rounded
from support import assert_identical, on_backend, run_python

import fewbits as fb
from fewbits.numeric.rounding import nearest_code

NARROW = [
    "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int2", "int4", "uint2", "uint4",
]  # fmt: skip
TO_INTEGER = {
    "nearest_even": round,
    "nearest_away": lambda x: (
        int(math.copysign(1, x)) * math.floor(abs(Fraction(x)) + Fraction(1, 2))
    ),
    "toward_zero": math.trunc,
    "up": math.ceil,
    "down": math.floor,
}


def values(tensor):
    return tensor.to(torch.float64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("carrier", [np.float32, np.float64])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_every_value_and_midpoint_matches_gfloat(isa, dtype, mode, carrier):
    x = probes(dtype, carrier)
    for saturate in (None, True, False)[: 3 if FLOATS[dtype].num_nans else 2]:
        expected = torch.from_numpy(rounded(dtype, x, mode, saturate))
        assert_identical(values(fb.cast(x, dtype, mode, saturate)), expected)


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_every_code_is_gfloats(isa, dtype):
    codes = np.arange(2**dtype.bits)
    with np.errstate(all="ignore"):
        decoded = gfloat.decode_ndarray(FLOATS[dtype], codes)
    result = fb.cast(decoded, dtype)
    assert_identical(values(result), torch.from_numpy(decoded))
    ours = result.codes() if isinstance(result, fb.Tensor) else result.view(torch.uint16)
    np.testing.assert_array_equal(ours.numpy()[~np.isnan(decoded)], codes[~np.isnan(decoded)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [fb.tf32, fb.float32], ids=str)
def test_wide_floats_match_gfloat(isa, dtype, mode):
    generator = np.random.default_rng(0)
    on_grid = rounded(
        dtype, generator.normal(size=4000) * 2.0 ** generator.integers(-150, 126, 4000)
    )
    middle = on_grid + np.array([dtype.spacing(v) for v in on_grid]) / 2
    x = np.concatenate([on_grid, middle, np.nextafter(middle, 0), [3.5e38, -1e300, 1e-300]])
    for source in x, x[:-3].astype(np.float32):
        expected = torch.from_numpy(rounded(dtype, source, mode))
        assert_identical(values(fb.cast(source, dtype, mode)), expected)


@pytest.mark.parametrize("dtype", [d for d in SMALL_FLOATS if d.bits <= 8], ids=str)
def test_rounding_without_torch_matches_gfloat(dtype):
    x = probes(dtype, np.float64)
    ours = [dtype.value_of(nearest_code(dtype, float(value))) for value in x]
    assert_identical(torch.tensor(ours, dtype=torch.float64), torch.from_numpy(rounded(dtype, x)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", [*(f"{u}int{b}" for u in ("", "u") for b in (*range(2, 9), 16, 32, 64))]
)
def test_integers(isa, name, mode):
    dtype = fb.as_dtype(name)
    ends = np.array([0, dtype.min, dtype.max, 2**20, -(2**24), 1e30], dtype=float)
    for carrier in np.float32, np.float64:
        points = (ends[:, None] + np.arange(-4, 4.1, 0.25)).astype(carrier).ravel()
        x = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
        expected = [min(max(TO_INTEGER[mode](v), dtype.min), dtype.max) for v in x.tolist()]
        assert fb.cast(x, dtype, mode).tolist() == expected
    assert fb.cast([math.inf, -math.inf], dtype, mode).tolist() == [dtype.max, dtype.min]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [fb.bfloat16, fb.float32, fb.float64], ids=str)
def test_large_integers_are_rounded_once(dtype, mode):
    step = 2 ** (60 - dtype.mantissa_bits)
    numbers = [s * (2**60 + k * step // 2 + d) for s in (1, -1) for k in range(4) for d in (0, 1)]
    expected = [TO_INTEGER[mode](Fraction(n, step)) * step for n in numbers]
    assert fb.cast(torch.tensor(numbers), dtype, mode).tolist() == expected


def test_integers_to_integers_saturate():
    x = torch.tensor([-(2**63), -(2**31) - 1, -9, 5, 2**53 + 1, 2**63 - 1])
    for dtype in fb.int4, fb.uint8, fb.int16, fb.int32, fb.int64:
        assert fb.cast(x, dtype).tolist() == x.clamp(dtype.min, dtype.max).tolist()
    huge = np.array([2**64 - 1, 2**63, 7], dtype=np.uint64)
    assert fb.cast(huge, "int64").tolist() == [2**63 - 1, 2**63 - 1, 7]
    assert fb.cast(huge, "bf16", "down").tolist() == [2**64 - 2**56, 2**63, 7]


@pytest.mark.parametrize("dtype", [fb.nf4, fb.iq4, fb.codebook_dtype([3, -1, 0.5])], ids=str)
def test_codebooks(isa, dtype):
    table = torch.tensor(dtype.values, dtype=torch.float64)
    x = torch.cat([table, torch.empty(500).double().uniform_(dtype.min, dtype.max)])
    distance = table - x[:, None]
    up = distance.where(distance >= 0, math.inf).argmin(1)
    down = distance.where(distance <= 0, -math.inf).argmax(1)
    expected = {
        "nearest_even": distance.abs().argmin(1),
        "nearest_away": distance.abs().argmin(1),
        "up": up,
        "down": down,
        "toward_zero": up.where(table[up].abs() < table[down].abs(), down),
    }
    for mode, codes in expected.items():
        assert fb.cast(x, dtype, mode).codes().tolist() == codes.tolist()
    assert fb.cast([-1e9, 1e9], dtype).tolist() == [dtype.min, dtype.max]


SOURCES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz,
]  # fmt: skip


@pytest.mark.parametrize("target", ["e4m3", "fp4", "bf16", "fp32", "fp64", "int3", "int32", "nf4"])
@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_every_source_type(isa, source, target):
    x = (torch.rand(9, 1031) * 120).to(source)
    for view in x, x.T[::2]:
        expected = fb.cast(view.double(), target, "up")
        assert_identical(values(fb.cast(view, target, "up")), values(expected))


def test_from_one_packed_type_to_another(isa):
    x = fb.cast(torch.randn(5, 603) * 3, "e3m2")
    for source in x, x.to(fb.tiled), x.T, fb.quantize(x, "int4"):
        assert fb.cast(source, "fp4").tolist() == fb.cast(source.dequantize(), "fp4").tolist()


@pytest.mark.parametrize("name", NARROW)
def test_ml_dtypes_arrays_go_in_and_come_out(isa, name):
    dtype = fb.as_dtype(name)
    array = np.arange(2**dtype.bits, dtype=np.uint8).view(getattr(ml_dtypes, name)).repeat(5)[::-1]
    back = fb.cast(array, name).numpy()
    assert back.dtype == array.dtype
    np.testing.assert_array_equal(back.astype(float), array.astype(float))
    assert_identical(fb.cast(array, "fp32"), torch.from_numpy(array.astype(np.float32)))


def test_torchs_packed_fp4_goes_in():
    x = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert fb.cast(x, "fp32").tolist() == [[0.5, 1, 6, -6]]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_input(layout):
    x = torch.randn(4, 6).relu()
    sparse = x.to_sparse(layout=layout)
    assert fb.cast(sparse, "e4m3").tolist() == fb.cast(x, "e4m3").tolist()
    assert fb.quantize(sparse, "int4").tolist() == fb.quantize(x, "int4").tolist()
    assert torch.equal(fb.matmul(sparse, x.T), fb.matmul(x, x.T))


def test_which_results_are_plain():
    for name in "float64", "float32", "float16", "bfloat16", "int8", "uint8", "int64", "bool":
        result = fb.cast([1.0], name)
        assert (type(result), result.dtype) == (torch.Tensor, getattr(torch, name))
    for name, dtype in (
        ("e4m3", torch.float32),
        ("tf32", torch.float32),
        ("int4", torch.int8),
        ("uint3", torch.uint8),
    ):
        result = fb.cast(torch.ones(2).half(), name)
        assert (type(result), result.dtype, result.storage_dtype) == (
            fb.Tensor,
            dtype,
            fb.as_dtype(name),
        )


def test_fp8_overflow(isa):
    x = [448, 464, 465, 1000, -1000]
    assert fb.cast(x, "e4m3").tolist() == [448, 448, 448, 448, -448]
    assert str(fb.cast(x, "e4m3", saturate=False).tolist()) == "[448.0, 448.0, nan, nan, nan]"


def test_no_double_rounding(isa):
    x = 1 + 2**-8 + 2**-40
    for source in torch.tensor([x], dtype=torch.float64), [x], np.array([x]):
        assert fb.cast(source, "bf16").tolist() == [1.0078125]


def test_the_ends_of_e8m0(isa):
    ends = torch.tensor([0, 255], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    assert str(fb.cast(ends, "fp64").tolist()) == f"[{2.0**-127}, nan]"
    assert fb.cast([0.0, 1e-45, -1.0, math.inf], "e8m0").codes().tolist() == [0, 0, 255, 254]


@pytest.mark.parametrize("source", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["fp4", "e2m3", "int4", "int8", "int32", "nf4"])
def test_what_cannot_be_expressed_is_an_error(isa, dtype, source):
    with pytest.raises(ValueError, match="has no NaN"):
        fb.cast(torch.tensor([1, math.nan], dtype=source), dtype)
    with pytest.raises(ValueError, match="outside"):
        fb.cast(torch.tensor([1, -1e12], dtype=source), dtype, saturate=False)
    assert fb.cast(torch.ones(1, dtype=source), dtype, saturate=False).item() == 1


def test_wrong_arguments_name_the_cause():
    with pytest.raises(ValueError, match="has scaling"):
        fb.cast([1.0], "int4:g32")
    for preset in "mxfp4", "q4_k":
        with pytest.raises(ValueError, match="has scaling"):
            fb.cast([1.0], preset)
    with pytest.raises(ValueError, match="nearest_even"):
        fb.cast([1.0], "int4", "nearest")
    with pytest.raises(TypeError, match="complex"):
        fb.cast(torch.ones(1, dtype=torch.complex64), "int4")


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("e4m3", 1, 1.125), ("bf16", -2 - 2**-6, -2), ("fp4", 0, 0.5), ("int4", -3, -2),
     ("int32", 7, 8), ("iq4", 13, 25), ("e8m0", 2, 4), ("fp32", 1, 1 + 2**-23)],
)  # fmt: skip
@pytest.mark.parametrize("share", [0.5, 0.1])
def test_stochastic_rounding_is_unbiased_and_independent(isa, dtype, low, high, share):
    x = torch.full((40_000,), low + share * (high - low), dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    draws = torch.stack(
        [values(fb.cast(x, dtype, "stochastic", generator=generator)) for _ in "ab"]
    )
    assert set(draws.unique().tolist()) == {low, high}
    rose = (draws == high).double()
    assert rose.mean().item() == pytest.approx(share, abs=0.008)
    pairs = torch.stack([rose[0, :-1], rose[1, :-1], rose[0, 1:]])
    assert (pairs.corrcoef() - torch.eye(3)).abs().max() < 0.02


def test_a_seed_repeats_on_any_back_end_and_thread_count(isa):
    x, before = torch.randn(300, 301), torch.get_num_threads()

    def draw(threads):
        torch.set_num_threads(threads)
        return fb.cast(x, "e4m3", "stochastic", generator=torch.Generator().manual_seed(5)).codes()

    with on_backend("reference"):
        expected = draw(1)
    assert torch.equal(draw(3), expected)
    assert torch.equal(draw(before), expected)


def test_stochastic_rounding_keeps_exact_values(isa):
    x = finite_values(fb.float8_e5m2).repeat(50)
    np.testing.assert_array_equal(values(fb.cast(x, "e5m2", "stochastic")), x)


def test_to_on_a_plain_tensor():
    x = torch.randn(3, 4)
    expected = fb.cast(x, "e4m3").tolist()
    e4m3 = fb.float8_e4m3fn
    for result in x.to(e4m3), x.to(dtype=e4m3), x.to("cpu", e4m3), torch.nn.Parameter(x).to(e4m3):
        assert (result.storage_dtype, result.tolist()) == (e4m3, expected)
    assert x.to("meta", e4m3).is_meta
    assert x.to(fb.float32) is x
    assert x.to(e4m3).to(fb.int4).storage_dtype == fb.int4
    assert x.to(e4m3).to(torch.float8_e4m3fn).view(torch.uint8).equal(x.to(e4m3).codes())
    with pytest.raises(TypeError, match="quantize_model"):
        torch.nn.Linear(2, 2).to(e4m3)
    with pytest.raises(TypeError, match=r"fewbits\.cast"):
        torch.zeros(3, dtype=e4m3)


def test_to_works_whichever_is_imported_first_and_patches_nothing():
    code = """if True:
        import fewbits as fb, torch
        to = torch.Tensor.to
        print(torch.tensor([1.3]).to(fb.float4_e2m1fn).item(), torch.Tensor.to is to)
    """
    assert run_python(code).stdout.split() == ["1.5", "True"]


@pytest.mark.parametrize("dtype", ["e4m3", "bf16", "nf4", "fp64"])
def test_gradients_pass_straight_through(dtype):
    x, weights = torch.randn(5, requires_grad=True), torch.randn(5).bfloat16().float()
    (fb.cast(x, dtype) * weights).sum().backward()
    assert torch.equal(x.grad, weights)
