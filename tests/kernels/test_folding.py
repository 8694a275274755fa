"""Products with `int8:g32:fold`. The portable kernels fold, as do those with int8 instructions."""

import pytest
import torch
from architectures import quantized
from support import on_backend, relative_error, takes_bytes
from tiny import logits, token_ids

import fewbits as fb

FOLD = "int8:g32:fold"
FORMATS = [
    "int4:g32", "iq4:g32", "int2:g64", "uint4:g64:asym", "int5:g16", "q2_k", "q3_k", "q4_k", "q6_k",
    "iq4_xs", "q5_1", "mxfp4", "nvfp4",
]  # fmt: skip


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "cols"), [(24, 512), (29, 300), (25, 80)])
def test_a_folded_product_is_near_the_exact_one(native_isa, format, rows, cols):
    w, x, bias = (
        fb.quantize(torch.randn(43, cols), format),
        torch.randn(rows, cols),
        torch.randn(43),
    )
    ours, plain = (fb.linear(x, w, bias, compute=each) for each in (FOLD, "int8:g32"))
    assert relative_error(ours, x @ w.dequantize().T + bias) < 0.012
    assert torch.equal(ours, plain) != takes_bytes(native_isa)
    assert torch.equal(fb.linear(x[:3], w, bias, compute=FOLD), plain[:3])


@pytest.mark.parametrize("value", [0, 1e-30, -3.0, 1e30])
def test_rows_of_one_value_do_not_overflow(native_isa, value):
    """Mixing puts all of such a span into four of its columns."""
    w = fb.quantize(torch.full((9, 256), float(value)), "int4:g32:scale=float32", "search")
    x = torch.ones(24, 256)
    torch.testing.assert_close(
        fb.linear(x, w, compute=FOLD), x @ w.dequantize().T, rtol=0.005, atol=0
    )


def test_outliers_cost_no_more_than_in_groups_of_32():
    w, x = torch.randn(64, 1024), torch.randn(48, 1024)
    x[:, 5::128] *= 60
    w[:, 5::128] /= 60  # As in a model, the outliers do not drown the other columns' products.
    w = fb.quantize(w, "int4:g32")
    with on_backend("portable"):
        errors = [
            (fb.linear(x, w, compute=each) - x @ w.dequantize().T).norm()
            for each in (FOLD, "int8:g32", "int8:g128")
        ]
    assert errors[0] < errors[1] < 0.7 * errors[2]


def test_a_value_that_is_not_finite_spoils_only_its_row(native_isa):
    x = torch.randn(24, 256)
    x[3, 200], x[7, 0] = torch.nan, torch.inf
    out = fb.linear(x, fb.quantize(torch.randn(8, 256), "int4:g32"), compute=FOLD)
    assert out.isnan().all(1).nonzero().flatten().tolist() == [3, 7]
    assert out.isnan().sum() == 16


def test_a_prompt_is_folded_however_it_is_cut(native_isa):
    model, ids = quantized(recipe=fb.Recipe("int4:g32", kv_cache=None)), token_ids(1, 40)
    with torch.no_grad():
        whole = model.model(ids).last_hidden_state
        cache = model.model(ids[:, :38]).cache
        assert torch.equal(model.model(ids[:, 38:], cache=cache)[0], whole[:, 38:])
    plain = quantized(recipe=fb.Recipe("int4:g32", compute="int8:g32", kv_cache=None))
    assert torch.equal(logits(model, ids[:, :9]), logits(plain, ids[:, :9])) != takes_bytes(
        native_isa
    )


@pytest.mark.parametrize(
    ("weights", "compute"), [("iq4", FOLD), ("q4_k", FOLD), ("int5", "int8:g32")]
)
def test_auto_folds_only_weights_that_lose_far_more_than_folding(weights, compute):
    assert (
        quantized(recipe=fb.Recipe(weights)).config.quantization_config.recipe["compute"] == compute
    )


def test_plain_and_wide_weights_are_not_folded(native_isa):
    x, w = torch.randn(24, 256), torch.randn(8, 256)
    for each in w, fb.quantize(w, "int7"):
        assert torch.equal(*(fb.linear(x, each, compute=name) for name in (FOLD, "int8:g32")))


@pytest.mark.parametrize("shape", [(26, 5), (6, 1)], ids=["a large batch", "one token"])
def test_both_ways_to_generate_agree(shape):
    with on_backend("portable"):
        model, ids = quantized(recipe=fb.Recipe(), tie_word_embeddings=False), token_ids(*shape)
        options = {"max_new_tokens": 12, "attention_mask": torch.ones_like(ids)}
        assert torch.equal(fb.generate(model, ids, **options), model.generate(ids, **options))


def test_fold_is_only_a_compute_type():
    assert fb.Format(str(fb.Format(FOLD))) == fb.Format("int8", fold=True) != fb.Format("int8")
    with pytest.raises(ValueError, match="only for the compute type int8:g32"):
        fb.Format("int4:g32:fold")
    with pytest.raises(ValueError, match="stores nothing"):
        fb.quantize(torch.ones(32), FOLD)
    with pytest.raises(ValueError, match="stores nothing"):
        fb.Recipe(kv_cache=FOLD)
