"""Each test names a private part of torch that compat/torch_training.py relies on."""

import sys
import weakref

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from fewbits.compat import torch_training as compat
from fewbits.compat.introspection import version_of


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


def from_parameter(x):
    return compat.comes_from_parameter(x, through=Identity)


def test_tensor_version_counts_changes_through_views():
    x = torch.ones(4)
    before = version_of(x)
    x[:2].zero_()
    assert version_of(x.detach()) > before


def test_storage_weak_ref_identifies_memory_without_keeping_it():
    x = torch.ones(4)
    key, storage = compat.storage_key(x), weakref.ref(x.untyped_storage())
    assert {key} == {compat.storage_key(x[2:])} != {compat.storage_key(x.clone())}
    del x
    assert storage() is None


def test_the_name_of_the_log_softmax_node():
    x = torch.ones(4, requires_grad=True)
    assert compat.is_log_softmax_output(x.log_softmax(0))
    assert not compat.is_log_softmax_output(x.softmax(0))


def test_tensor_base_leads_from_a_view_to_its_parameter():
    frozen = nn.Parameter(torch.ones(2, 2), requires_grad=False)
    assert from_parameter(frozen.T[:1])
    assert not from_parameter(frozen.clone().T)


def test_the_name_of_the_cast_node_and_accumulate_grad_variable():
    parameter = nn.Parameter(torch.ones(2))
    assert from_parameter(parameter.bfloat16())
    assert not from_parameter((parameter * 2).bfloat16())


def test_the_name_of_a_custom_functions_node():
    assert from_parameter(Identity.apply(nn.Parameter(torch.ones(2))))


def test_module_parameters_and_modules():
    layers = nn.Sequential(nn.ReLU(), nn.MultiheadAttention(4, 1))
    assert compat.is_container(layers)
    assert not any(map(compat.is_container, layers))


def test_conv_nd_is_the_base_of_convolutions():
    for kind in nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d:
        assert issubclass(kind, compat.Convolution)


def test_dtensor_local_tensor(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        compat.local_shard(sharded).zero_()
        assert not sharded.to_local().any()
    finally:
        distributed.destroy_process_group()
