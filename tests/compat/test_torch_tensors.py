"""Each private name of torch in compat/torch_tensors.py still does what fewbits needs of it."""

import inspect
from operator import attrgetter

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import fewbits as fb
from fewbits.compat import torch_tensors

aten = torch.ops.aten
NAMES = [
    "_C.DisableTorchFunction", "_C.DisableTorchFunctionSubclass", "_C.DispatchKeySet.add",
    "_C.DispatchKey.CompositeImplicitAutograd", "_C.DispatchKey.Conjugate",
    "_C.DispatchKey.Negative", "_C.DispatchKey.PythonTLSSnapshot", "_C.TensorBase.untyped_storage",
    "_C._ForceDispatchKeyGuard", "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dispatch_tls_local_exclude_set", "_C._dispatch_tls_local_include_set",
    "_C._disabled_torch_function_impl",
    "_C._set_throw_on_mutable_data_ptr", "Tensor._make_wrapper_subclass",
    "_has_compatible_shallow_copy_type", "_tensor_str._tensor_str", "library.get_kernel",
    "ops.aten._neg_view", "ops.aten._nested_view_from_buffer", "ops.aten._nested_view_from_jagged",
    "ops.aten._reshape_alias_copy", "ops.aten._to_copy.default", "ops.aten._unsafe_view.default",
    "ops.aten.add.Tensor._op_dk", "ops.aten.add.Tensor._schema",
    "ops.aten.set_.source_Tensor_storage_offset", "utils._pytree.register_pytree_node",
]  # fmt: skip


@pytest.fixture
def q():
    return fb.quantize(torch.randn(4, 32), "int4")


@pytest.mark.parametrize("name", NAMES)
def test_torch_has(name):
    attrgetter(name)(torch)


def test_make_wrapper_subclass_takes_sizes_strides_and_an_offset():
    tensor = torch_tensors.make_wrapper_subclass(fb.Tensor, (2, 3), (1, 2), 5, dtype=torch.half)
    with torch_tensors.without_override():
        facts = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    assert facts == ((2, 3), (1, 2), 5, torch.half)


def test_set_throw_on_mutable_data_ptr_stops_native_code(q):
    with pytest.raises(RuntimeError, match="data pointer"):
        to_dlpack(q)


def test_disable_torch_function_subclass_skips_the_hook():
    class Hooked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return "hooked"

    tensor = torch.ones(1).as_subclass(Hooked)
    assert tensor.numel() == "hooked"
    with torch_tensors.without_override():
        assert tensor.numel() == 1


def test_tensor_str_prints_the_values_alone():
    assert torch_tensors.format_values(torch.tensor([[1], [2]]), 2) == "[[1],\n   [2]]"


def test_is_param_marks_a_parameter(q):
    assert vars(torch.nn.Parameter(q, False))[torch_tensors.PARAMETER_MARK] is True


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 does not call this hook")
def test_the_compile_cache_asks_for_stable_hash_for_caching():
    from torch._functorch._aot_autograd import autograd_cache

    assert f".{torch_tensors.CACHE_KEY_METHOD}()" in inspect.getsource(autograd_cache)


def test_schema_says_which_arguments_are_written():
    schema = torch_tensors.schema_of(aten.add_.Tensor)
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    assert (schema.is_mutable, written) == (True, ["self"])
    assert not torch_tensors.schema_of(aten.add.Tensor).is_mutable


def test_dispatch_has_kernel_for_dispatch_key_finds_composites():
    assert torch_tensors.is_composite(aten.matmul.default)
    assert not torch_tensors.is_composite(aten.mm.default)


def test_op_dk_runs_a_composite_kernel():
    x = torch.randn(3, 3)
    assert torch.equal(torch_tensors.call_composite(aten.matmul.default, x, x), x @ x)


def test_force_dispatch_key_guard_restores_lazy_signs():
    negative = torch._C.DispatchKey.Negative
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(negative)):
        with torch_tensors.with_lazy_signs():
            assert not torch._C._dispatch_tls_local_exclude_set().has(negative)
        assert torch._C._dispatch_tls_local_exclude_set().has(negative)


def test_get_kernel_puts_a_check_before_the_operators_that_take_a_storage(q):
    plain = torch.zeros(4, 32)
    with torch_tensors.without_override(), pytest.raises(RuntimeError, match="take over"):
        torch_tensors.can_share_storage(plain, q)
    with pytest.raises(RuntimeError, match="take over"):
        plain.set_(q, 0, (4, 32), (32, 1))
    with torch_tensors.without_override():
        assert torch_tensors.can_share_storage(q, q)  # This goes on to torch's own kernel.


def test_tensor_base_untyped_storage_ignores_the_override(q):
    assert type(torch_tensors.raw_storage(q)) is torch.UntypedStorage
    assert torch_tensors.raw_storage(q) is torch_tensors.raw_storage(q)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch lacks distributed")
def test_fsdp_allocates_a_shard_with_new_zeros_and_calls_the_gather_hooks(q):
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    source = inspect.getsource(_fsdp_param)
    for call in "param_data.new_zeros(", ".fsdp_pre_all_gather(", ".fsdp_post_all_gather(":
        assert call in source
    as_fsdp = {"__name__": _fsdp_param.__name__, "q": q}
    assert type(eval("q.new_zeros((2, 32))", as_fsdp)) is fb.Tensor
    assert type(q.new_zeros((2, 32))) is torch.Tensor


def test_masked_is_recognized_as_the_caller_of_where():
    x, mask = fb.cast([1.0, 2.0], "e4m3"), torch.tensor([False, False])
    assert torch.masked.amax(x, 0, mask=mask).item() == -torch.inf
    assert torch.where(mask, x, -torch.inf).tolist() == [-448, -448]
