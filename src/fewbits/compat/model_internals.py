"""The private state of torch modules and of transformers models that inference depends on."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import GenerationMixin
from transformers.integrations import moe
from transformers.utils import output_capturing

HookTable = dict[int, Callable[..., Any]]
# The methods by which a model changes how `generate` treats it.
GENERATION_STEPS = {
    "generate", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation",
    "_prepare_position_ids_for_generation", "_prepare_cache_for_generation", "_sample", "_prefill",
    "_get_logits_processor",
}  # fmt: skip


def submodule_table(module: nn.Module) -> dict[str, Any]:
    """Returns the live dictionary of a module's children, which shows every later change."""
    return module._modules


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Returns the live dictionary of a module's own buffers."""
    return module._buffers


def detached_copy(module: nn.Module) -> Any:
    """Returns a copy with the same children and tensors in tables of its own, and with no hooks."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), _compiled_call_impl=None)
    for name in "_modules", "_parameters", "_buffers":
        vars(other)[name] = dict(vars(module)[name])
    for name in "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks":
        vars(other)[name] = OrderedDict()
    return other


def pre_hook_table(module: nn.Module) -> HookTable:
    """Returns the live dictionary of the hooks that run before a module's forward."""
    return module._forward_pre_hooks


def hook_tables(module: nn.Module) -> tuple[HookTable, HookTable]:
    """Returns the live dictionaries of the hooks that run before and after a module's forward."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hook_tables() -> tuple[HookTable, HookTable]:
    """Returns the live dictionaries of the hooks that run around every module's forward."""
    return torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks


def remove_pre_hooks(module: nn.Module, kind: type) -> None:
    """Removes the pre-hooks of this class, which were registered with `with_kwargs=True`.

    torch removes a hook only through its handle, which a copied or unpickled model has lost.
    """
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
        del hooks[key], module._forward_pre_hooks_with_kwargs[key]


def is_output_recorder(hook: object) -> bool:
    """Tells whether transformers left this hook, idle, after it returned hidden states."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.utils.")


def is_recording_outputs() -> bool:
    """Tells whether a model that is running collects its layers' hidden states or other outputs."""
    return bool(output_capturing._active_collector.get())


def has_default_cache(model: Any) -> bool:
    """Tells whether `generate` would give the model a `DynamicCache`."""
    return bool(model._supports_default_dynamic_cache())


def has_gated_experts(module: Any) -> bool:
    """Tells whether transformers declares these experts to be plain gated MLPs."""
    is_plain = getattr(type(module), "_apply_gate", None) is moe._default_apply_gate
    layout = map(vars(module).get, ("has_gate", "is_concatenated", "has_post_expert_norm"))
    return is_plain and [*map(bool, layout)] == [True, True, False]


def has_usual_generation(model: Any) -> bool:
    """Tells whether `generate` would only pass the model ids, a mask, positions and its cache."""
    kind, base = type(model), GenerationMixin
    is_inherited = all(getattr(kind, name, 0) is getattr(base, name) for name in GENERATION_STEPS)
    return is_inherited and not vars(model).keys() & GENERATION_STEPS and has_default_cache(model)


def attention_implementation(config: Any) -> str | None:
    """Returns the name of the attention function that a model with this config calls."""
    name: str | None = config._attn_implementation
    return name
