"""The bridge from `model(...)` to fused steps, taken whenever they give the same result."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.autograd.forward_ad import unpack_dual

from fewbits.compat.introspection import parameter_table
from fewbits.compat.model_internals import (
    global_hook_tables,
    has_gated_experts,
    is_recording_outputs,
)
from fewbits.compat.torch_pytree import tree_leaves
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.fusion.coverage import FUSED, OUTPUT_FLAGS, Coverage, unfused
from fewbits.inference.fusion.layer_runs import FusedLayers
from fewbits.inference.fusion.lone_experts import FusedExperts
from fewbits.inference.fusion.mutation_guard import MutationGuard
from fewbits.inference.fusion.reader import (
    STOCK_PACKAGES,
    NotCoveredError,
    Reader,
    Storage,
    Watched,
)
from fewbits.inference.fusion.replay import (
    Place,
    holds_tokens,
    is_recorded,
    keep_gradients_in,
    lacks_gradients,
    refusing_gradients,
    trainable_and_frozen,
    unmark,
    with_replay,
)
from fewbits.inference.fusion.self_check import DiffersError, check_layers, classes_in
from fewbits.inference.fusion.shells import with_shell
from fewbits.inference.kv_cache import Call, cache_format_of, cache_in, is_tracing
from fewbits.inference.packed_attention import IN_MODEL, core_of, has_kernel
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.cpu import CpuBackend
from fewbits.modules.replacements import Forward
from fewbits.numeric.formats import Format
from fewbits.runtime.steps import HEAD_STEP

# A body passes on any argument that it does not name. Only these leave its layers as they are.
_HARMLESS = {
    "past_key_values", "cache", "use_cache", "return_dict", "cache_position", "position_ids",
    "logits_to_keep", "num_items_in_batch", "labels", "token_type_ids", "image_sizes",
}  # fmt: skip
_NOT_IN_TABLE = "its architecture has no fused steps"


class FusedBody(Forward):
    """Replaces the `forward` of a model's body. The modules themselves stay as they are.

    A decoder outside the table gets one too, so that its attention reads a packed cache.
    """

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self._architecture = architecture_of(body)
        self._names = [*inspect.signature(type(body).forward).parameters][1:]
        self._guard: MutationGuard | None = None
        self._built_for: tuple[Any, ...] = ()
        self._fused: FusedLayers | str = _NOT_IN_TABLE  # A string says why there are no steps.
        self._places: list[Place] = []
        self._is_stock = False
        self._checked: object = None  # the classes that agreed with transformers

    def __getstate__(self) -> tuple[Any]:
        return (self.module,)

    def __setstate__(self, state: tuple[Any]) -> None:
        FusedBody.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.own(*args, **kwargs)
        inputs = dict(zip(self._names, args, strict=False)) | kwargs
        unmark(cache := cache_in(inputs))
        if not torch.is_grad_enabled():
            return self._forward(inputs, args, kwargs)
        is_stale = self._is_stale()
        places, frozen = trainable_and_frozen(_places(self.module) if is_stale else self._places)
        trainable = [x for *_, x in places]
        tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
        if any(unpack_dual(x).tangent is not None for x in tensors):
            return self.own(*args, **kwargs)
        given = [*filter(is_recorded, tensors)]
        if not (given or trainable):
            return self._forward(inputs, args, kwargs)
        if lacks_gradients(cache):
            with torch.no_grad():
                output = self._forward(inputs, args, kwargs)
            return refusing_gradients(output, given + trainable)
        if self._is_trained(given, trainable, is_stale) or self._asks_for_more(kwargs):
            keep_gradients_in(cache, self.module.config)
            return self.own(*args, **kwargs)
        if isinstance(fused := self.current(), str) or holds_tokens(cache):
            return self.own(*args, **kwargs)
        assert self._guard
        return with_replay(fused.forward, self.own, inputs, places, frozen, self._guard)

    def _forward(self, inputs: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call that records no gradients."""
        if self._asks_for_more(kwargs):
            return self.own(*args, **kwargs)
        token = IN_MODEL.set(True)
        try:
            fused = self.current()
            return self.own(*args, **kwargs) if isinstance(fused, str) else fused.forward(inputs)
        finally:
            IN_MODEL.reset(token)

    def _is_trained(
        self, given: list[torch.Tensor], trainable: list[torch.Tensor], is_stale: bool
    ) -> bool:
        """Tells whether gradients were asked for, and are not merely required by default."""
        if self.module.training or not trainable or any(x.is_leaf for x in given):
            return True
        if any(type(x) is not nn.Parameter for x in trainable):
            return True
        return not (_is_stock(self.module, Watched()) if is_stale else self._is_stock)

    def _asks_for_more(self, kwargs: dict[str, Any]) -> bool:
        """Tells whether a call asks for something that fused layers do not provide."""
        for name, value in kwargs.items():
            if name in OUTPUT_FLAGS:
                if value:
                    return True
            elif value is not None and name not in self._names and name not in _HARMLESS:
                return True
        return is_recording_outputs()

    def current(self) -> FusedLayers | str:
        """Returns the steps, which it renews if they are stale, or why none can run now."""
        body = self.module
        if any(global_hook_tables()):
            return "every module has a hook"
        if torch.is_autocast_enabled("cpu"):
            return "autocast is on"
        if body.training and vars(body).get("layerdrop"):
            return "dropout is on"
        if self._is_stale():
            self._rebuild()
        return self._fused

    def _is_stale(self) -> bool:
        is_same = self._built_for == (cpu_backend(), id(self.module.config))
        return not (self._guard and is_same) or self._guard.sees_a_change()

    def _rebuild(self) -> None:
        body, backend, watched = self.module, cpu_backend(), Watched()
        try:
            if self._architecture is None:
                raise NotCoveredError(_NOT_IN_TABLE)
            coverage = _coverage(body, Storage(), watched)
            assert isinstance(backend, CpuBackend)
            if self._checked != (classes := classes_in(body)):
                check_layers(coverage, core_of(backend))
            self._fused, self._checked = with_shell(coverage, core_of(backend)), classes
        except NotCoveredError as error:
            if isinstance(error, DiffersError):
                warnings.warn(f"{error}, so {type(body).__name__} runs unfused", stacklevel=2)
            self._fused = str(error)
        self._places, self._is_stock = _places(body), _is_stock(body, watched)
        self._guard = MutationGuard(body, body.config, watched)
        self._built_for = backend, id(body.config)


def _places(body: nn.Module) -> list[Place]:
    tables = ((module, parameter_table(module)) for module in body.modules())
    return [(m, name, x) for m, table in tables for name, x in table.items() if x is not None]


def _is_stock(body: nn.Module, watched: Watched) -> bool:
    """Tells whether a body has no adapter, hook or dropout, so that a call can be repeated."""
    reader = Reader(body, Storage(), 0, False, watched)
    try:
        for child in body.children():
            reader.require_stock(child)
        reader.require_no_dropout(body)
    except NotCoveredError:
        return False
    return True


def _coverage(body: Any, storage: Storage, watched: Watched) -> Coverage:
    if not isinstance(cpu_backend(), CpuBackend):
        raise NotCoveredError("the reference back end is in use")
    architecture: Any = architecture_of(body)
    (coverage := Coverage(body, architecture, storage, watched)).require_packed()
    return coverage


def _bodies(model: Any) -> list[Any]:
    return [module for module in model.modules() if architecture_of(module)]


def fuse(model: Any) -> None:
    """Installs a `FusedBody` on each of the model's bodies whose `forward` is not replaced."""
    bodies = _bodies(model)
    for module in () if bodies else model.modules():
        if has_gated_experts(module) and "forward" not in vars(module):
            FusedExperts(module).install()
    if not bodies and model.can_generate() and (decoder := model.get_decoder()) is not model:
        is_stock = type(decoder).__module__.startswith(STOCK_PACKAGES)
        bodies = [decoder] if is_stock and hasattr(decoder, "config") else []
    for body in bodies:
        if "forward" not in vars(body):
            FusedBody(body).install()


def fused_layers(body: Any) -> FusedLayers | str:
    """Returns a body's steps, or why none can run now."""
    if isinstance(forward := vars(body).get("forward"), FusedBody):
        return forward.current()
    return "the model's forward is replaced" if forward else "the model is not quantized"


def skips_padding(model: Any) -> bool:
    """Tells whether all of a model's layers leave out the padding that `ragged.LENGTHS` marks."""
    each = [*map(fused_layers, _bodies(model))]
    return bool(each) and all(not isinstance(f, str) and f.skips_padding for f in each)


def predict_path(model: Any, storage: Storage, cache_format: Format | None) -> str:
    """Says how a model with this storage will run. It may be on the meta device."""

    def describe(body: Any) -> str:
        try:
            return _coverage(body, storage, Watched()).describe()
        except NotCoveredError as error:
            return unfused(str(error))

    return _summary([*map(describe, _bodies(model))], cache_format)


def describe_path(model: Any) -> str:
    """Says whether a model runs fused when it is not being trained, and if not, why."""
    each = map(fused_layers, _bodies(model))
    paths = [unfused(f) if isinstance(f, str) else f.coverage.describe() for f in each]
    return _summary(paths, formats.usual if (formats := cache_format_of(model)) else None)


def _summary(paths: list[str], cache_format: Format | None) -> str:
    if paths and cache_format and not has_kernel(cache_format) and paths[0].startswith(FUSED):
        return unfused(f"the cache's groups are no multiple of {HEAD_STEP}")
    return "; ".join(dict.fromkeys(paths)) or unfused(_NOT_IN_TABLE)
