"""Runs a model's bodies as fused steps, whenever they give what transformers' code would."""

import inspect
import warnings
from functools import cached_property
from typing import Any

import torch

from fewbits.compat.model_internals import global_hook_tables, is_recording_outputs
from fewbits.compat.torch_pytree import tree_leaves
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.fusion.coverage import FUSED, OUTPUT_FLAGS, Coverage, general_path
from fewbits.inference.fusion.direct import DirectDecoder
from fewbits.inference.fusion.hosted import HostedLayers, fused_parts
from fewbits.inference.fusion.mutation_guard import MutationGuard
from fewbits.inference.fusion.reader import (
    STOCK_PACKAGES,
    NotCoveredError,
    Reader,
    Settings,
    Storage,
    may_be_copied,
)
from fewbits.inference.fusion.self_check import require_agreement
from fewbits.inference.fusion.shortcuts import Replacements, Shortcuts, replaced
from fewbits.inference.kv_cache import cache_format_of
from fewbits.inference.packed_attention import IN_MODEL, is_readable
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.cpu import CpuBackend
from fewbits.kernels.ops.steps import HEAD_STEP
from fewbits.modules.stand_ins import Forward
from fewbits.numeric.formats import Format

# A body passes on any argument that it does not name. Only these leave its layers as they are.
_HARMLESS = {
    "past_key_values", "cache", "use_cache", "return_dict", "cache_position", "position_ids",
    "logits_to_keep", "num_items_in_batch", "labels", "token_type_ids", "image_sizes",
}  # fmt: skip
_NOT_IN_TABLE = "its architecture has no fused steps"


class Fused:
    """A body's steps, which hold until its modules change."""

    def __init__(self, coverage: Coverage, backend: CpuBackend, output_class: Any) -> None:
        self.coverage, self._backend, self.output_class = coverage, backend, output_class
        self.agreeing_heads: dict[type, bool] = {}  # by the class of a model around the body
        shortcuts, parts = Shortcuts(coverage.reader, backend), fused_parts(coverage, backend)
        unfused = {i: coverage.layers[i] for i in coverage.reasons}
        self.replacements = {
            index: shortcuts.within(layer, parts.get(index))
            for index, layer in unfused.items()
            if may_be_copied(layer)
        }

    @cached_property
    def direct(self) -> DirectDecoder | None:
        return DirectDecoder(self.coverage, self._backend) if self.coverage.whole_body else None

    @cached_property
    def _hosted(self) -> HostedLayers:
        return HostedLayers(self.coverage, self._backend)

    def run_hosted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layers = [*self.coverage.layers]
        for index, replacements in self.replacements.items():
            layers[index] = replaced(layers[index], replacements)
        return self._hosted.forward(layers, args, kwargs)


class FusedBody(Forward):
    """Stands in for the `forward` of a model's body. The modules themselves stay as they are.

    A decoder outside the table gets one too, for its shortcuts and its packed attention.
    """

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self._architecture = architecture_of(body)
        self._names = [*inspect.signature(type(body).forward).parameters][1:]
        self._guard: MutationGuard | None = None
        self._built_for: tuple[Any, ...] = ()
        self._fused: Fused | str = _NOT_IN_TABLE  # A string says why there are no steps.
        self._replacements: Replacements = {}  # for a body that has no steps
        self._parameters: list[torch.Tensor] = []
        self._checked: set[object] = set()  # the kinds of layer that agreed with transformers
        self._output_class: Any = None

    def __getstate__(self) -> tuple[Any]:
        return (self.module,)

    def __setstate__(self, state: tuple[Any]) -> None:
        FusedBody.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return self.own(*args, **kwargs)
        if self._asks_for_more(args, kwargs):
            return self.own(*args, **kwargs)
        token = IN_MODEL.set(True)
        try:
            return self._forward(args, kwargs)
        finally:
            IN_MODEL.reset(token)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._refresh():
            return self.own(*args, **kwargs)
        if isinstance(fused := self._fused, str):
            body = replaced(self.module, self._replacements) if self._replacements else self.module
            return type(body).forward(body, *args, **kwargs)
        inputs = dict(zip(self._names, args, strict=False)) | kwargs
        if fused.direct and (fields := fused.direct.forward(inputs)):
            output, as_object = fused.output_class(**fields), kwargs.get("return_dict")
            as_object = self.module.config.return_dict if as_object is None else as_object
            return output if as_object else output.to_tuple()
        return fused.run_hosted(args, kwargs)

    def _asks_for_more(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tells whether a call asks for something that fused layers do not provide."""
        for name, value in kwargs.items():
            if name in OUTPUT_FLAGS:
                if value:
                    return True
            elif value is not None and name not in self._names and name not in _HARMLESS:
                return True
        if torch.is_grad_enabled():
            given = tree_leaves((args, kwargs))
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in given):
                return True
        return is_recording_outputs()

    def current(self) -> Fused | str:
        """Returns the steps, or why none can run now."""
        return self._refresh() or self._fused

    def _refresh(self) -> str | None:
        """Returns why every module has to be called now, if so. Otherwise it renews stale steps."""
        body = self.module
        if any(global_hook_tables()):
            return "every module has a hook"
        if torch.is_autocast_enabled("cpu"):
            return "autocast is on"
        if body.training and vars(body).get("layerdrop"):
            return "dropout is on"
        built_for = cpu_backend(), id(body.config)
        is_stale = not self._guard or built_for != self._built_for or self._guard.sees_a_change()
        parameters = body.parameters() if is_stale else self._parameters
        if torch.is_grad_enabled() and any(p.requires_grad for p in parameters):
            return "gradients are recorded"
        if is_stale:
            self._rebuild()
            self._built_for = built_for
        return None

    def _rebuild(self) -> None:
        body, backend, settings = self.module, cpu_backend(), Settings()
        try:
            if self._architecture is None:
                raise NotCoveredError(_NOT_IN_TABLE)
            coverage = Coverage(body, self._architecture, Storage(), settings)
            assert isinstance(backend, CpuBackend)
            self._check(coverage, backend)
            self._fused, self._replacements = Fused(coverage, backend, self._output_class), {}
        except NotCoveredError as error:
            self._fused, self._replacements = str(error), {}
            # transformers would add its recording hooks anew for each copy of the body.
            records = any(getattr(body.config, name, False) for name in OUTPUT_FLAGS)
            if isinstance(backend, CpuBackend) and not records:
                reader = Reader(body.config, Storage(), 0, settings)
                self._replacements = Shortcuts(reader, backend).within(body)
        self._guard = MutationGuard(body, settings.values())
        self._parameters = [*body.parameters()]

    def _check(self, coverage: Coverage, backend: CpuBackend) -> None:
        """Compares with transformers, unless these very classes have been compared before."""
        kinds: set[object] = {"whole body"} if coverage.whole_body else set()
        for index in *coverage.fused, *coverage.parts:
            classes = tuple(map(type, coverage.layers[index].modules()))
            kinds.add((index, index in coverage.fused, classes))
        if kinds <= self._checked:
            return
        try:
            output_class = require_agreement(coverage, backend)
        except NotCoveredError as error:
            warnings.warn(f"{error}, so {type(self.module).__name__} runs unfused", stacklevel=2)
            raise
        self._checked |= kinds
        if coverage.whole_body:
            self._output_class = output_class


def _bodies(model: Any) -> list[Any]:
    return [module for module in model.modules() if architecture_of(module)]


def fuse(model: Any) -> None:
    """Installs a `FusedBody` on each of the model's bodies whose `forward` is not replaced."""
    bodies = _bodies(model)
    if not bodies and model.can_generate() and (decoder := model.get_decoder()) is not model:
        is_stock = type(decoder).__module__.startswith(STOCK_PACKAGES) and hasattr(
            decoder, "config"
        )
        bodies = [decoder] if is_stock else []
    for body in bodies:
        if "forward" not in vars(body):
            FusedBody(body).install()


def fused_steps(body: Any) -> Fused | str:
    """Returns a body's steps, or why none can run now."""
    if isinstance(forward := vars(body).get("forward"), FusedBody):
        return forward.current()
    return "the model's forward is replaced" if forward else "the model is not quantized"


def predict_path(model: Any, storage: Storage, cache_format: Format | None) -> str:
    """Says how a model with this storage will run. It may be on the meta device."""

    def describe(body: Any) -> str:
        try:
            return Coverage(body, architecture_of(body), storage, {}).describe()  # type: ignore[arg-type]
        except NotCoveredError as error:
            return general_path(str(error))

    return _summary([*map(describe, _bodies(model))], cache_format)


def describe_path(model: Any) -> str:
    """Says whether a model runs fused when no gradients are recorded, and if not, why."""
    with torch.no_grad():
        each = [*map(fused_steps, _bodies(model))]
    paths = [general_path(f) if isinstance(f, str) else f.coverage.describe() for f in each]
    return _summary(paths, cache_format_of(model))


def _summary(paths: list[str], cache_format: Format | None) -> str:
    if paths and cache_format and not is_readable(cache_format) and paths[0].startswith(FUSED):
        return general_path(f"the cache's groups are no multiple of {HEAD_STEP}")
    return "; ".join(dict.fromkeys(paths)) or general_path(_NOT_IN_TABLE)
