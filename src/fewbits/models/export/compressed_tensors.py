"""Exporting to compressed-tensors, which vLLM and transformers load.

Linear layers and experts are packed. checkpoints/foreign/vllm.py states the rules for both.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fewbits.checkpoints.assembly import take_apart, to_torch
from fewbits.checkpoints.foreign import compressed_tensors_writer as writer
from fewbits.checkpoints.foreign import vllm
from fewbits.checkpoints.inspection import head_prefixes
from fewbits.compat.transformers_converters import revert_weight_conversion
from fewbits.errors import InputError
from fewbits.models.export import vllm_experts as experts
from fewbits.models.export.floats import Float
from fewbits.models.export.target import (
    Obstacle,
    Output,
    describe_storage,
    input_width,
    is_wide_float,
    scaled_weight,
)
from fewbits.modules import meta_model
from fewbits.modules.carried import carried_of
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.formats import Format
from fewbits.tensors.core.weights import arithmetic_of, storage_of


class CompressedTensors(Float):
    name = "compressed-tensors"
    needs_packed_weights = True
    candidates = "int4:g128", "int4:g64", "int4:g32", "int8:g128", "int8:g64", "int8:g32", "bf16"

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        experts.layouts(skeleton)
        obstacles = self.obstacles(skeleton)
        weights = [ref.name for ref in parameter_refs(skeleton) if ref.role == "weights"]
        if weights and all(name in obstacles for name in weights):
            raise InputError(
                f"{weights[0]} and every other weight would stay a float, since "
                f"{obstacles[weights[0]].reason}; use --to fewbits or float"
            )

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        head, text = skeleton.get_output_embeddings(), _text_modules(skeleton)
        stored, body = _stored_names(skeleton), {*skeleton.base_model.modules()}

        def obstacle(ref: ParameterRef) -> Obstacle | None:
            module, name = ref.places[0].module, ref.places[0].module_name
            is_linear = isinstance(module, nn.Linear) and ref.role == "weights"
            if not is_linear and ref.kind != "experts":
                kind = type(module).__name__
                return Obstacle(f"compressed-tensors packs Linear layers alone, not {kind}")
            if len(ref.places) > 1:
                return Obstacle("compressed-tensors cannot tie packed layers")
            if is_linear and name not in stored:
                return Obstacle("transformers rearranges this weight when it saves and loads")
            if vllm.is_in_router(name):
                return Obstacle("vLLM keeps a router in floats")
            if module is head or module not in body:
                return Obstacle("vLLM packs a head only if an override names it", True)
            if module not in text:
                return Obstacle("outside the language model, an override must name a layer", True)
            if any(part in vllm.UNQUANTIZED for part in name.split(".")):
                return Obstacle("vLLM builds such a layer in floats", True)
            return None

        found = {ref.name: obstacle(ref) for ref in parameter_refs(skeleton) if ref.role}
        return {name: each for name, each in found.items() if each}

    def holds(self, format: Format, cols: int) -> bool:
        return writer.holds(format, cols) or is_wide_float(format)

    def nearest(self, format: Format, cols: int) -> Format:
        return vllm.nearest(format, cols)

    def family(self, ref: ParameterRef) -> str:
        module = ref.places[0].module_name
        return {"matrix": vllm.fused_family(module), "experts": module}.get(
            ref.kind or "", ref.name
        )

    def scheme(self, format: Format | None) -> object:
        return writer.arguments(format) if format and format.is_scaled else None

    def review(self, formats: Mapping[ParameterRef, Format], compute: Format | None) -> None:
        if not (scaled := {ref: format for ref, format in formats.items() if format.is_scaled}):
            raise InputError("no linear layer of this model has scales; use --to float")
        for ref, format in scaled.items():
            if ref.kind == "experts":
                experts.require_runnable(ref, format, compute)
        doubts = dict.fromkeys(self._doubt(ref, each, compute) for ref, each in scaled.items())
        for doubt in filter(None, doubts):
            warnings.warn(doubt, stacklevel=1)

    def _doubt(self, ref: ParameterRef, format: Format, compute: Format | None) -> str | None:
        """Returns a warning if vLLM would not compute with this weight as fewbits does."""
        is_fused = any(ref.places[0].module_name.endswith(members) for members in vllm.FUSED)
        is_cut = format.block[0] == vllm.BLOCK and is_fused and len(ref.parameter) % vllm.BLOCK
        if not vllm.has_kernel(format) or is_cut:
            nearest = self.nearest(format, input_width(ref))
            where = " in layers of these sizes" if is_cut else ""
            return (
                f"transformers loads {format}, but vLLM has no kernel for it{where}; "
                f"the nearest format that it runs is {nearest}"
            )
        if vllm.quantizes_inputs_unasked(format):
            return (
                f"on Blackwell GPUs, vLLM also rounds the activations of {format} weights, "
                "and so loses more than fewbits measures"
            )
        if compute and compute.is_scaled and not writer.carries(format, compute):
            possible = vllm.input_format(format)
            return (
                f"compressed-tensors cannot ask vLLM for {compute} compute on {format} weights, so "
                f"their inputs stay floats there; to measure what it runs, use --compute "
                f"{possible or 'none'}"
            )
        return None

    def flaw(self, family: list[ParameterRef]) -> str | None:
        weights = [weight for ref in family if (weight := scaled_weight(ref)) is not None]
        for ref, weight in zip(family, weights, strict=False):
            has_order = storage_of(weight).transform is not None
            if has_order or not self.holds(weight.format, input_width(ref)):
                return describe_storage(weight)
        if len({repr(self.scheme(weight.format)) for weight in weights}) > 1:
            return "vLLM joins it with layers that have another format"
        if family[0].kind == "experts":  # A stack has one global scale, and the two are not joined.
            return None
        outer_scales = (storage_of(weight).outer_scale for weight in weights)
        if len({float(scale) for scale in outer_scales if scale is not None}) > 1:
            return "vLLM joins it with layers that have another global scale"
        return None

    def write(self, model: Any, output: Output) -> None:
        packed: dict[str, torch.Tensor] = {}
        config = meta_model.unquantized(model.config)
        config.dtype = torch.float32  # Loaders would round the scales to a narrower dtype.
        skeleton, schemes, replaced = meta_model.skeleton(config), {}, []
        layouts = experts.layouts(skeleton)
        for ref in parameter_refs(model):
            if (weight := scaled_weight(ref)) is None:
                continue
            module, compute = ref.places[0].module_name, arithmetic_of(weight).compute
            layers = {module: take_apart(weight)}
            if ref.kind == "experts":
                experts.require_runnable(ref, weight.format, compute)
                names = layouts[module].layers(ref)
                layers = dict(
                    zip(names, writer.split_rows(layers[module], len(names)), strict=True)
                )
            for layer, fields in layers.items():
                stored, schemes[module] = writer.write(fields, compute)
                packed |= {f"{layer}.{key}": to_torch(values) for key, values in stored.items()}
            replaced.append(ref.name)
        if trouble := experts.trouble_in_transformers(layouts, schemes):
            warnings.warn(
                f"load this model in vLLM or fewbits: transformers misreads {trouble}", stacklevel=1
            )
        config.quantization_config = _settings(skeleton, schemes, layouts)
        config.quantization_config["ignore"] += _carried_layers(model)
        self._save(model, config, self._state(model, replaced) | packed, output)


def _settings(
    skeleton: Any, schemes: Mapping[str, dict[str, Any]], layouts: Mapping[str, experts.Layout]
) -> dict[str, Any]:
    """Builds the quantization_config.

    It lists both names of a module that is renamed on saving, because transformers matches the name
    in the model and vLLM matches the name in the file.
    """
    stored = _stored_names(skeleton)
    linear = {name: m for name, m in skeleton.named_modules() if isinstance(m, nn.Linear)}

    are_experts_alike = len({repr(schemes.get(module)) for module in layouts}) == 1

    def spellings(name: str) -> list[str]:
        if name in layouts:
            return layouts[name].targets(in_any_block=are_experts_alike)
        names = [name, stored.get(name, name)]
        if renaming := vllm.RENAMED.get(skeleton.config.get_text_config().model_type):
            names += [each.replace(*renaming) for each in names]
        # Where the keys serve as values too, vLLM still asks about the values' layer.
        if name.endswith(".k_proj") and name.replace(".k_proj", ".v_proj") not in linear:
            names += [each.replace(".k_proj", ".v_proj") for each in names]
        return [*dict.fromkeys(names)]

    floats = [name for name in linear if name not in schemes]
    head = [name for name, module in linear.items() if module is skeleton.get_output_embeddings()]
    return writer.settings_of(
        {spelling: scheme for name, scheme in schemes.items() for spelling in spellings(name)},
        [spelling for name in floats for spelling in spellings(name)],
        may_target_class=floats == head and not layouts,  # In vLLM, a router may be a "Linear".
    )


def _carried_layers(model: Any) -> list[str]:
    """Names the carried layers, which stay floats, for a runtime that builds them."""
    matrices = [name for name, tensor in carried_of(model).items() if tensor.ndim > 1]
    heads = tuple(head_prefixes(matrices))
    others = (name.removesuffix(".weight") for name in matrices if not name.startswith(heads))
    return [*(f"re:^{re.escape(prefix)}.*" for prefix in heads), *others]


def _text_modules(model: Any) -> set[nn.Module]:
    """Returns the modules of the language model, leaving out any vision or audio tower."""
    config = model.config
    has_towers = config.get_text_config() is not config and not config.is_encoder_decoder
    return {*(model.get_decoder() if has_towers and model.can_generate() else model).modules()}


def _stored_names(skeleton: Any) -> dict[str, str]:
    """Maps each linear layer to its name in a saved model, unless saving rearranges its weight."""
    state = skeleton.state_dict()
    saved = {id(tensor): key for key, tensor in revert_weight_conversion(skeleton, state).items()}
    kept = {
        name: saved[id(state[f"{name}.weight"])]
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Linear) and id(state.get(f"{name}.weight")) in saved
    }
    return {
        name: key.removesuffix(".weight") for name, key in kept.items() if key.endswith(".weight")
    }
