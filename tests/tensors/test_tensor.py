"""A packed tensor under torch's own operations."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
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


TAKING_THE_STORAGE = """
import torch, fewbits as fb
from torch import nn

q, plain = fb.quantize(torch.randn(4, 32), "int8"), torch.ones(4, 32)
before = q.dequantize()
for line in (
    "plain.data = q",
    "with torch.inference_mode(): plain.data = q",
    "nn.utils.vector_to_parameters(q.flatten(), [nn.Parameter(plain)])",
    "plain.set_(q)",
    "plain.set_(q, 0, (4, 32), (32, 1))",
    "plain.set_(q.untyped_storage())",
    "plain.set_(torch.Tensor.untyped_storage(q), 0, (4, 32), (32, 1))",
    "q.set_(plain)",
    "q.untyped_storage().data_ptr()",
    "q.untyped_storage().share_memory_()",
    "q.untyped_storage().copy_(plain.untyped_storage())",
    "q.untyped_storage().byteswap(torch.float32)",
    "q.storage().tolist()",
    "torch.utils.dlpack.to_dlpack(q)",
    "torch.Tensor.apply_(q, abs)",
    "torch.frombuffer(q, dtype=torch.uint8)",
    "torch.nested.as_nested_tensor(q)",
):
    try:
        exec(line)
        print("accepted:", line)
    except (RuntimeError, BufferError, ValueError, TypeError):
        assert torch.equal(q + 0, before) and (plain + 1).sum() == 256, line
assert torch.Tensor.share_memory_(q).is_shared() and q.data_ptr() == 0
"""


def test_taking_the_storage_is_an_error_and_no_crash():
    done = run_python(TAKING_THE_STORAGE)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_other_subclasses_and_modules_still_set_data():
    class Other(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    other = torch.Tensor._make_wrapper_subclass(Other, (2,))
    other.data = torch.Tensor._make_wrapper_subclass(Other, (3,))
    assert other.shape == (3,)
    layer = nn.Linear(32, 4, bias=False)._apply(lambda w: fb.quantize(w, "int8"))
    assert isinstance(layer.weight, fb.Tensor)


def test_a_storage_has_a_size_and_an_identity(q):
    assert q.untyped_storage() is q.untyped_storage() is not q.clone().untyped_storage()
    assert q.untyped_storage().nbytes() == q.numel() * 4
    assert (q.is_set_to(q[:]), q.is_set_to(q[1:]), q.is_set_to(q.clone())) == (True, False, False)


READS = {
    "tensor": lambda t: torch.tensor(t),
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.float64),
    "sparse": lambda t: t.to_sparse_csr().to_dense(),
    "sparse values": lambda t: torch.sparse_coo_tensor(torch.arange(12)[None], t).to_dense(),
    "nested": lambda t: torch.nested.nested_tensor([t, t[:2]]).to_padded_tensor(0),
    "foreach": lambda t: torch._foreach_norm([t, t[1:]])[1],
    "as_strided_copy": lambda t: torch.as_strided_copy(t[5], (3,), (2,), 1),
    "as_strided_scatter": lambda t: t[5].as_strided_scatter(torch.ones(3), (3,), (2,), 321),
    "a rank into out": lambda t: torch.linalg.matrix_rank(t, out=(out := torch.tensor(0))) * out,
    "linear into out": lambda t: F.linear(torch.ones(2, 64), t, out=torch.empty(0)),
    "a lazy conjugate": torch.inference_mode()(lambda t: torch.fft.hfftn(t)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reads_give_the_decoded_values(read):
    q = fb.quantize(torch.randn(12, 64), "int4")
    torch.testing.assert_close(read(q) + 0, read(q.dequantize()))


def test_a_private_copy_is_not_rounded():
    variance, x = fb.quantize([0.0, 1.0], "int4"), torch.ones(2)
    actual, expected = (F.gaussian_nll_loss(x, -x, v) for v in (variance, variance.dequantize()))
    assert actual == expected


def test_views_that_strides_do_not_describe_are_refused(q):
    for view in torch.view_as_complex, torch._neg_view:
        with pytest.raises(RuntimeError, match="dequantize"):
            view(q.view(-1, 2))
    with pytest.raises(RuntimeError, match="past the 768 elements"):
        q.as_strided((4,), (1,), 766)


@pytest.mark.filterwarnings("ignore:An output with")
def test_a_refused_call_writes_to_none_of_its_outputs():
    fitting, too_long = fb.cast(torch.zeros(2), "e4m3"), fb.cast(torch.zeros(3), "e4m3")
    with pytest.raises(RuntimeError, match="cannot resize"):
        torch.aminmax(torch.ones(2, 4), dim=1, out=(fitting, too_long))
    assert fitting.tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:An output with")
def test_out_is_never_resized(q):
    for function in torch.sum, lambda t, _, out: torch.add(fb.cast(1, "e4m3"), 1, out=out):
        with pytest.raises(RuntimeError, match="cannot resize"):
            function(torch.ones(3), 0, out=q)
    assert q.resize_(12, 64) is q


def test_writes_to_several_views_all_take_effect():
    t = fb.cast([0, 0, 0], "int4")
    torch._foreach_add_([t[:2], t[1:]], 1)
    assert t.tolist() == [1, 2, 1]


def test_backward_notices_a_foreach_write():
    q, w = fb.quantize(torch.randn(32), "int4"), torch.ones(32, requires_grad=True)
    loss = (w * q).sum()
    torch._foreach_mul_([q], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_write_in_16_bits_leaves_other_groups_as_they_were():
    q = fb.quantize(torch.randn(4, 64).bfloat16(), "int4", "search")
    before = q.dequantize()
    q[torch.tensor([0])] = 9
    assert torch.equal(q.dequantize()[1:], before[1:])


@pytest.mark.parametrize("normalize", [F.batch_norm, F.instance_norm])
def test_running_statistics_are_updated(normalize):
    x, mean = torch.randn(3, 4, 5) + 9, fb.cast(torch.zeros(4), "e4m3")
    expected = torch.zeros(4)
    for each in mean, expected:
        normalize(x, each, torch.ones(4), None, None, True)
    assert mean.tolist() == fb.cast(expected, "e4m3").tolist()


@pytest.mark.parametrize("how", ["foreach", "fused"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam])
def test_an_optimizer_step_is_rounded_once(optimizer, how):
    t = fb.cast(torch.randn(4, 32), "e4m3")
    ours, theirs, gradient = nn.Parameter(t), nn.Parameter(t.dequantize()), torch.randn(4, 32)
    for parameter in ours, theirs:
        parameter.grad = gradient.clone()
        optimizer([parameter], lr=0.3, **{how: True}).step()
    assert ours.tolist() == fb.cast(theirs, "e4m3").tolist()


def test_a_zeroth_power_is_the_identity():
    assert fb.quantize(torch.randn(3, 3), "int4").matrix_power(0).tolist() == torch.eye(3).tolist()


def test_attention_widens_16_bit_operands_without_rounding():
    operands = [fb.quantize(5 * torch.randn(2, 2, 6, 8).bfloat16(), "nf4") for _ in range(3)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        actual = F.scaled_dot_product_attention(*operands)
        expected = F.scaled_dot_product_attention(*(t.float().dequantize() for t in operands))
    torch.testing.assert_close(actual, expected.bfloat16())
