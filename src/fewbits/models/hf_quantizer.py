"""The quantizer through which transformers saves and loads fewbits models."""

import glob
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits.checkpoints.integrity import check_folder, checking
from fewbits.checkpoints.native import flatten, narrowest, open_checkpoint
from fewbits.checkpoints.sources import remember_origin
from fewbits.compat.transformers_loading import (
    allow_casts_and_plain_saving,
    ignore_stored_keys,
    mark_initialized,
)
from fewbits.contents.listing import wrong_shape
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.inference.kv_cache import set_cache_format
from fewbits.inference.prepare import prepare_for_inference
from fewbits.kernels.base.memory import contiguous_allocations
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.models.carrying import recover, recover_from_origin
from fewbits.models.save_pretrained import save_through_fewbits
from fewbits.modules import meta_model
from fewbits.modules.adapters import support_adapters
from fewbits.modules.carried import carried_of, knows_carried, pack_carried
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.choices import as_method
from fewbits.numeric.parts import version_for
from fewbits.numeric.recipes import Recipe, as_recipe
from fewbits.quantization.api import fresh_weights, quantize_in_place
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.recurrent_layers import with_sensitive_projections_wide
from fewbits.quantization.unmeasured import at_risk, unrun_weights, with_safe_format
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight, storage_of
from fewbits.utils.versions import require_known_version

METHOD = "fewbits"
_DEFAULT = "int4:g32"
IMPORTED = "imported"  # the `method` of a model that another program quantized

save_through_fewbits(METHOD)


@register_quantization_config(METHOD)
class FewbitsConfig(QuantizationConfigMixin):
    """The `quantization_config` of a fewbits model.

    Pass one to `from_pretrained` to quantize a float model as it loads.
    """

    def __init__(
        self,
        recipe: object = _DEFAULT,
        method: str = "search",
        *,
        format_version: int = 1,
        quant_method: str = METHOD,
        device: str = "cpu",
        **unknown: object,
    ) -> None:
        require_known_version(format_version)
        if unknown:
            raise InputError(f"unknown quantization settings: {', '.join(unknown)}")
        self.quant_method = METHOD  # type: ignore[assignment]
        parsed = as_recipe(_parsed(recipe) if isinstance(recipe, dict) else recipe)
        formats = parsed.weights, parsed.embeddings, *parsed.overrides.values()
        compute, settings = parsed.compute, parsed.to_dict()
        version = version_for([*formats, None if isinstance(compute, str) else compute])
        is_newer = parsed.kv_cache == "auto" or device != "cpu" or method == "autoround"
        self.format_version = max(version, 3) if is_newer else version
        if device != "cpu":  # It is the kind of device for which the recipe was settled.
            self.device = device
        # The overrides are a list of pairs, since their order matters and config.json sorts keys.
        overrides = [*map(list, settings["overrides"].items())]
        self.recipe: dict[str, Any] = settings | {"overrides": overrides}
        self.method = method if method == IMPORTED else as_method(method)


def recipe_of(config: FewbitsConfig) -> Recipe:
    """Returns the recipe that a `quantization_config` records as JSON."""
    return _parsed(config.recipe)


def record(config: FewbitsConfig, recipe: Recipe, device: str) -> None:
    """Replaces the recipe in a config that a model and its quantizer share."""
    vars(config).pop("device", None)
    vars(config).update(vars(FewbitsConfig(recipe, config.method, device=device)))


def _parsed(settings: dict[str, Any]) -> Recipe:
    if strange := settings.keys() - {field.name for field in fields(Recipe)}:
        raise InputError(f"unknown recipe settings: {', '.join(sorted(strange))}")
    return Recipe(**settings | {"overrides": dict(settings.get("overrides", ()))})


@register_quantizer(METHOD)
class FewbitsQuantizer(HfQuantizer):
    """Loads and saves packed weights from within `from_pretrained` and `save_pretrained`.

    Before loading, it reads the packed weights itself and leaves placeholders for them.
    transformers then loads the plain tensors, and afterwards the placeholders are replaced.
    """

    quantization_config: FewbitsConfig
    _loaded: dict[str, Tensor]

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # It trains through adapters.

    @property
    def is_compileable(self) -> bool:
        return True  # This lets a static cache use CUDA graphs.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            check_recipe(model, recipe_of(self.quantization_config))
            return
        paths = [Path(file) for file in kwargs["checkpoint_files"]]
        check_folder(paths[0].parent)
        with torch.device("cpu"), checking(paths):
            recover(model, paths)
            self._read_packed(model, paths)

    def _read_packed(self, model: Any, paths: list[Path]) -> None:
        dtype = torch.get_default_dtype()  # transformers has set it to the model's dtype.
        kept, self._loaded = meta_model.float32_names(model, dtype), {}
        with contiguous_allocations(), open_checkpoint(paths) as checkpoint:
            for saved_name in checkpoint.descriptions:
                if (name := _name_in(model, saved_name)) is not None:
                    weight = checkpoint.read(saved_name)
                    assert isinstance(weight, Tensor)
                    _hold_place(model, name, weight)
                    own = torch.float32 if name in kept else dtype
                    self._loaded[name] = as_weight(weight, own, arithmetic_of(weight))
            # transformers would compare two packed weights by their codes alone, and tie them.
            stored = {_name_in(model, name) for name in checkpoint.names}
            for pair in [*model.all_tied_weights_keys.items()]:
                if stored.issuperset(pair) and self._loaded.keys() & pair:
                    del model.all_tied_weights_keys[pair[0]]
            # transformers sees the scales and other parts as tensors that it has no place for.
            placeless = *checkpoint.part_names, *carried_of(model)
            names = (name.removeprefix(f"{model.base_model_prefix}.") for name in placeless)
            ignore_stored_keys(model, [f"{re.escape(name)}$" for name in names])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        config = self.quantization_config
        if not self.pre_quantized:
            # A weight that the checkpoint lacks, such as a new head's, is there to be trained.
            recipe = recipe_of(config)
            fresh = {glob.escape(ref.names[0]): None for ref in fresh_weights(model, recipe)}
            recipe = replace(recipe, overrides={**fresh, **recipe.overrides})
            if recipe_of(config) == as_recipe(_DEFAULT):
                original = FloatModel(model)
                unrun = at_risk(unrun_weights(original, None), recipe)
                recipe = with_safe_format(recipe, unrun, original.parameter_refs)
                recipe = with_sensitive_projections_wide(recipe, model)
            applied = quantize_in_place(model, recipe, config.method, None, RunContext())
            adopt(model, applied.recipe, applied.method)
            return model
        for ref in parameter_refs(model):
            for weight in (self._loaded.pop(p.name) for p in ref.places if p.name in self._loaded):
                ref.set(weight.to(ref.parameter.device))
        model.hf_quantizer = self
        _make_ready(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state = model.state_dict(keep_vars=True)
        for name in meta_model.real_ties(model):
            if isinstance(state.get(name), Tensor):
                del state[name]
        seen: set[int] = set()
        narrow: dict[int, torch.Tensor] = {}  # Keyed by identity, which keeps the ties.
        for name, tensor in state.items():
            if isinstance(tensor, Tensor):
                # A tie that the config does not declare would not be made again on loading.
                state[name] = tensor.detach().to("cpu", copy=id(tensor) in seen)
                seen.add(id(tensor))
            elif isinstance(tensor, torch.Tensor):
                state[name] = narrow.setdefault(id(tensor), narrowest(tensor.detach().cpu()))
        return flatten(state | {name: _stored_form(x) for name, x in carried_of(model).items()})

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for ref in parameter_refs(model):
            if isinstance(ref.parameter, Tensor):
                ref.set(ref.parameter.detach().dequantize(), requires_grad=True)
        set_cache_format(model, None)
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # Saving leaves a name.
        kept = meta_model.float32_names(model, dtype)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32 if name in kept else dtype)
        return model


def _stored_form(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if isinstance(tensor, Tensor) else narrowest(tensor)


def _name_in(model: Any, saved: str) -> str | None:
    """Returns a saved weight's name in a model that may have gained or lost a head, or None."""
    prefix = f"{model.base_model_prefix}."
    for name in saved, saved.removeprefix(prefix), prefix + saved:
        try:
            model.get_parameter(name)
        except AttributeError:
            continue
        return name
    return None


def _hold_place(model: nn.Module, name: str, weight: Tensor) -> None:
    """Replaces a parameter by a placeholder with the shape of the weight's saved codes."""
    wanted = model.get_parameter(name).shape
    if weight.shape != wanted:
        raise wrong_shape(name, weight.shape, wanted)
    codes = torch.empty(*storage_of(weight).codes.shape, 1, dtype=torch.uint8, device="meta")
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    module.register_parameter(attribute, nn.Parameter(codes, False))
    if [*module.state_dict()] == [attribute] and not [*module.buffers()]:
        mark_initialized(module)  # Its initializer might otherwise read the placeholder's shape.


def _make_ready(model: Any) -> None:
    prepare_for_inference(model, recipe_of(model.hf_quantizer.quantization_config))
    support_adapters(model)
    remember_origin(model)
    allow_casts_and_plain_saving(model)


def adopt(model: Any, recipe: Recipe, method: str) -> None:
    """Does what `attach` does, for a user's model whose carried tensors are still to be packed."""
    if not knows_carried(model):
        recover_from_origin(model)
    pack_carried(model, recipe)
    attach(model, recipe, method)


def attach(model: Any, recipe: Recipe, method: str, device: torch.device | None = None) -> None:
    """Records the recipe in a newly quantized model, and makes it ready to run and to save.

    device: the one for which the recipe was settled, if the model is not there yet.
    """
    own = meta_model.own_config(model)
    meta_model.declare_real_ties(model, own)
    assert recipe.activations is not None
    own.dtype = TORCH_DTYPES[recipe.activations]
    own.quantization_config = FewbitsConfig(recipe, method, device=(device or model.device).type)
    model.hf_quantizer = FewbitsQuantizer(own.quantization_config)
    model.quantization_method = METHOD
    _make_ready(model)
