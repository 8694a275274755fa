"""A packed tensor under torch's own operations."""

import copy
import io
import pickle

import pytest
import torch
from support import assert_same_storage, relative_error, run_python
from torch import nn

import fewbits as fb

KINDS = ["int4:g32", "int3:g20:asym", "nf4:dq", "fp8:tensor", "int8:4x16", "e4m3:none", "bf16"]


@pytest.fixture(params=KINDS)
def q(request):
    return fb.quantize(torch.randn(12, 64), request.param)


def through_torch_save(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def test_there_is_one_flat_class(q):
    assert type(q) is fb.Tensor
    assert fb.Tensor.__bases__ == (torch.Tensor,)
    assert (q.dtype, q.device.type, q.layout) == (torch.float32, "cpu", torch.strided)
    assert type(q.dequantize()) is torch.Tensor
    assert f"format='{q.format}'" in repr(q)


VIEWS = {
    "row": lambda t: t[3],
    "element": lambda t: t[3, 5],
    "rows": lambda t: t[2:9:2],
    "groups": lambda t: t[:, 32:],
    "columns": lambda t: t[1:, 5:50:3],
    "transpose": lambda t: t.T,
    "transposed rows": lambda t: t.T[4:8],
    "reshape": lambda t: t.reshape(3, 4, 64),
    "flatten": lambda t: t.flatten(),
    "reshaped transpose": lambda t: t.T.reshape(-1),
    "permute": lambda t: t.view(3, 4, 64).permute(2, 0, 1),
    "expand": lambda t: t[None].expand(2, -1, -1),
    "chunk": lambda t: t.chunk(3)[1],
    "empty": lambda t: t[5:5],
    "gather": lambda t: t[torch.tensor([4, 0, 4])],
    "mask": lambda t: t[torch.arange(12) % 2 == 0],
}


@pytest.mark.parametrize("layout", [fb.packed, fb.tiled])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_and_their_copies_have_the_right_values(q, view, layout):
    expected, actual = view(q.dequantize()), view(q.to(layout))
    copies = actual.clone(), actual.contiguous(), copy.deepcopy(actual), through_torch_save(actual)
    for each in actual, *copies:
        assert each.shape == expected.shape
        assert each.tolist() == expected.tolist()


def test_codes_and_scales_of_a_view():
    q = fb.quantize(torch.randn(12, 64), "int4:g32:asym")
    assert torch.equal(q[2:5].scale, q.scale[2:5])
    assert torch.equal(q.T.codes(), q.codes().T)
    cut = q[:, 20:40]
    assert torch.equal((cut.codes() - cut.zero_point) * cut.scale, cut.dequantize())


@pytest.mark.parametrize(
    "function", [torch.sum, torch.abs, torch.std, lambda t: t.softmax(1), lambda t: t.argmax(0)]
)
def test_other_operators_decode(q, function):
    assert torch.equal(function(q), function(q.dequantize()))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, torch.clone, through_torch_save, lambda q: pickle.loads(pickle.dumps(q))],
)
def test_copies_are_equal_and_share_nothing(q, duplicate):
    before, other = q.dequantize(), duplicate(q.to(fb.tiled))
    assert_same_storage(other, q)
    other.zero_()
    assert torch.equal(q.dequantize(), before)


def test_torch_load_in_a_new_process(tmp_path):
    q = fb.quantize(torch.randn(2, 32), "int4")
    torch.save({"q": q}, tmp_path / "q.pt")
    code = "import sys, torch, fewbits; print(torch.load(sys.argv[1])['q'].tolist())"
    assert run_python(code, tmp_path / "q.pt").stdout.strip() == str(q.tolist())


def layer_with(weight):
    layer = nn.Linear(64, 12, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts(q, assign):
    source, target = layer_with(q), layer_with(fb.quantize(torch.randn(12, 64), q.format))
    target.load_state_dict(through_torch_save(source.state_dict()), assign=assign)
    assert_same_storage(target.weight, q)
    plain = nn.Linear(64, 12, bias=False)
    plain.load_state_dict(source.state_dict())
    assert torch.equal(plain.weight, q.dequantize())


WRITES = {
    "mul_": lambda t: t.mul_(2),
    "set row": lambda t: t.__setitem__(0, 1),
    "set by index": lambda t: t.__setitem__(torch.tensor([1, 4]), 2.0),
    "through a view": lambda t: t.T[3:40].fill_(1.5),
    "through data": lambda t: t.data.add_(1),
    "assigning data": lambda t: setattr(t, "data", torch.ones(12, 64)),
    "out=": lambda t: torch.add(torch.ones(12, 64), 2, out=t),
    "copy_": lambda t: t.copy_(torch.linspace(-1, 1, 64)),
    "foreach": lambda t: torch._foreach_mul_([t], 3),
    "init": lambda t: nn.init.constant_(t, 0.5),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_write_is_lost(q, write):
    x, before = torch.randn(2, 64), q.dequantize()
    fb.linear(x, q)
    expected = before.clone()
    write(expected), write(q)
    assert relative_error(q.dequantize(), expected) < 0.5 * relative_error(before, expected)
    torch.testing.assert_close(fb.linear(x, q), x @ q.dequantize().T, rtol=1e-5, atol=1e-4)


def test_a_write_leaves_other_groups_as_they_were():
    q = fb.quantize(torch.randn(4, 64), "int4", "search")
    before = q.dequantize()
    q[0, :32] = 9
    assert torch.equal(q.dequantize()[1:], before[1:])
    assert torch.equal(q.dequantize()[0, 32:], before[0, 32:])


def test_what_cannot_take_effect_raises():
    q = fb.quantize(torch.randn(12, 64), "int4")
    before = q.dequantize()
    with pytest.raises(RuntimeError, match="in place"):
        q.t_()
    with pytest.raises(ValueError, match="non-finite"):
        q.div_(0)
    assert torch.equal(q.dequantize(), before)


def test_layouts_hold_the_same_values(native_isa, q):
    tiled = q.to(fb.tiled)
    assert (q.storage_layout, tiled.storage_layout) == (fb.packed, fb.tiled)
    assert tiled.to(fb.packed).storage_layout == fb.packed
    assert_same_storage(tiled, q)


def test_a_forward_pass_changes_no_saved_byte(q, tmp_path):
    fb.save_tensors({"q": q}, tmp_path / "before")
    fb.linear(torch.ones(64), q)
    fb.save_tensors({"q": q}, tmp_path / "after")
    before, after = (fb.load_tensors(tmp_path / name)["q"] for name in ("before", "after"))
    assert_same_storage(after, before)
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_half_unpacks_nothing():
    layer = layer_with(fb.quantize(torch.randn(12, 64), "int4"))
    size = layer.weight.nbytes
    layer.half()
    assert (layer.weight.dtype, layer.weight.nbytes) == (torch.float16, size)
    assert layer(torch.ones(64).half()).dtype == torch.float16


def test_inference_mode(q):
    x = torch.randn(2, 3, 64)
    with torch.inference_mode():
        inside = layer_with(q)(x), q.T[3].tolist()
    assert torch.equal(inside[0], fb.linear(x, q))
    assert inside[1] == q.dequantize()[:, 3].tolist()


def test_raw_memory_is_never_handed_out(q):
    for use in torch.from_dlpack, lambda t: t.apply_(abs):
        with pytest.raises(BufferError, match="dequantize"):
            use(q)
    layer, x = layer_with(q), torch.randn(2, 64)
    before = layer(x)
    assert layer.share_memory().weight.is_shared()
    assert torch.equal(layer(x), before)
