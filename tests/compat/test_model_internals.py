"""Each test is named for the private name of torch or transformers whose change it detects."""

import torch
import transformers
from tiny import tiny_model, token_ids
from torch import nn
from torch.nn.modules import module as torch_module

from fewbits.compat import model_internals as internals
from fewbits.compat.introspection import parameter_table


class Hook:
    def __call__(self, *_):
        return None


def test_torch_module_modules():
    parent = nn.Sequential(nn.ReLU())
    table = internals.submodule_table(parent)
    parent[0] = nn.Tanh()
    assert dict.get(table, "0") is parent[0]


def test_torch_module_parameters():
    layer = nn.Linear(2, 2)
    table = parameter_table(layer)
    layer.weight = nn.Parameter(torch.ones(2, 2))
    assert dict.get(table, "weight") is layer.weight


def test_torch_module_buffers():
    norm = nn.BatchNorm1d(2)
    table = internals.buffer_table(norm)
    norm.running_mean = torch.ones(2)
    assert dict.get(table, "running_mean") is norm.running_mean


def test_a_detached_copy_shares_tensors_but_no_tables_or_hooks():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    layer.register_forward_pre_hook(lambda *_: seen.append(1))
    other = internals.detached_copy(layer)
    other.bias = None
    assert torch.equal(other(torch.eye(2)), layer.weight.T)
    assert (seen, layer.bias is None) == ([], False)


def test_transformers_output_capturing_active_collector():
    model, seen = tiny_model(), []
    model.model.layers[0].register_forward_hook(
        lambda *_: seen.append(internals.is_recording_outputs())
    )
    for wanted in False, True:
        model(token_ids(1, 2), output_hidden_states=wanted)
    assert seen == [False, True]


def test_transformers_steps_of_generation():
    assert all(hasattr(transformers.GenerationMixin, name) for name in internals.GENERATION_STEPS)
    assert internals.has_default_cache(tiny_model())
    assert not internals.has_default_cache(tiny_model("rwkv"))


def test_torch_module_forward_pre_hooks_and_forward_hooks():
    module, before, after = nn.ReLU(), Hook(), Hook()
    tables = *internals.hook_tables(module), internals.pre_hook_table(module)
    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
    assert [list(table.values()) for table in tables] == [[before], [after], [before]]


def test_torch_global_forward_pre_hooks_and_global_forward_hooks():
    before, after = Hook(), Hook()
    pre_hooks, hooks = internals.global_hook_tables()
    with (
        torch_module.register_module_forward_pre_hook(before),
        torch_module.register_module_forward_hook(after),
    ):
        assert before in pre_hooks.values()
        assert after in hooks.values()


def test_torch_module_forward_pre_hooks_with_kwargs():
    def tables(module):
        return {
            name: dict(value) for name, value in vars(module).items() if isinstance(value, dict)
        }

    module = nn.ReLU()
    module.register_forward_pre_hook(print, with_kwargs=True)
    expected = tables(module)
    module.register_forward_pre_hook(Hook(), with_kwargs=True)
    internals.remove_pre_hooks(module, Hook)
    assert tables(module) == expected


def test_transformers_utils_defines_the_hooks_that_record_outputs():
    model = tiny_model()
    model(token_ids(1, 3), output_hidden_states=True)
    tables = (table for module in model.modules() for table in internals.hook_tables(module))
    assert all(internals.is_output_recorder(hook) for table in tables for hook in table.values())
    assert not internals.is_output_recorder(Hook())


def test_transformers_config_attn_implementation():
    model = tiny_model()
    for name in "eager", "sdpa":
        model.set_attn_implementation(name)
        assert internals.attention_implementation(model.config) == name
