"""Exporting to MLX, which mlx-lm loads.

MLX computes in the dtype of a model's floats, its scales included, and in float32 if their dtypes
differ. So all of them are rounded to one 16-bit dtype, before the loss is measured.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fewbits.checkpoints.assembly import assemble, take_apart, to_numpy, to_torch
from fewbits.checkpoints.foreign import mlx
from fewbits.checkpoints.native import narrowest
from fewbits.contents.fields import Array, Fields
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.models.export.fitting import set_matrix
from fewbits.models.export.floats import save_folder
from fewbits.models.export.target import (
    Obstacle,
    Output,
    Target,
    describe_storage,
    input_width,
    is_wide_float,
    scaled_weight,
)
from fewbits.models.mlx.architectures import ARCHITECTURES, language_config
from fewbits.models.mlx.config import config_for_mlx
from fewbits.models.mlx.placements import NESTED, Placement, placements
from fewbits.modules import meta_model
from fewbits.modules.carried import carried_of, set_carried
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.names import as_dtype
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.file_sizes import FileSizes
from fewbits.tensors.core.weights import exact_values, storage_of

USUAL = mlx.affine(4, 64)  # what mlx-lm's converter gives a layer by default
# mlx-lm computes with these in float32, and they do not widen the activations.
_FLOAT32 = "e_score_correction_bias", "expert_bias", "linear_attn.A_log"
# Upper bounds on the bytes of a safetensors header, apart from its tensors and for each of them.
_HEADER_BYTES, _ENTRY_BYTES = 400, 110


class Mlx(Target):
    """`check` comes first, and settles the tensors' names and the dtype for the calls after it."""

    name = mlx.METHOD
    packs_carried = False
    candidates = *(str(mlx.affine(bits, size)) for bits in mlx.BITS for size in mlx.GROUPS), "bf16"

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        language = _language_of(skeleton)
        if skeleton.get_output_embeddings() is None or not skeleton.can_generate():
            raise InputError(
                f"mlx-lm runs language models with a head, not {type(skeleton).__name__}"
            )
        config_for_mlx(language)
        self._placed = placements(skeleton, language)
        if any(ref.name not in self._placed for ref in parameter_refs(skeleton)):
            warnings.warn(
                "mlx-lm runs only the language model, so the folder leaves out the vision and "
                "audio towers",
                stacklevel=1,
            )
        # A model that was trained in bfloat16 may overflow float16.
        is_float16 = skeleton.config.dtype == torch.float16
        self._dtype, self._rounds = torch.float16 if is_float16 else torch.bfloat16, False

    def check_weights(self, original: FloatModel, run_context: RunContext) -> None:
        language = _language_of(original.model)  # The stored weights may have broken a tie.
        config_for_mlx(language)
        self._placed = placements(meta_model.skeleton_like(original.model), language)
        if carried := carried_of(original.model):
            warnings.warn(
                f"mlx-lm does not use {min(carried)} or any other tensor that the model only "
                "carries, such as a prediction head's, so the folder leaves them out",
                stacklevel=1,
            )
            set_carried(original.model, {})

    def check_recipe(self, recipe: Recipe) -> None:
        if isinstance(compute := recipe.compute, Format) and compute.is_scaled:
            raise InputError(f"mlx-lm does not round activations to {compute}; drop --compute")
        if recipe.activations:
            self._dtype = TORCH_DTYPES[recipe.activations]

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        found = {}
        for ref in parameter_refs(skeleton):
            if ref.name not in self._placed:
                found[ref.name] = Obstacle("they are left out of the folder", False, True)
            elif ref.name.endswith(".kv_b_proj.weight"):
                found[ref.name] = Obstacle("mlx-lm transposes half of latent attention's matrix")
            elif ref.kind == "convolution":
                found[ref.name] = Obstacle("MLX keeps convolutions in floats")
        return found

    def holds(self, format: Format, cols: int) -> bool:
        settings = mlx.settings_of(format)
        return cols % settings["group_size"] == 0 if settings else is_wide_float(format)

    def nearest(self, format: Format, cols: int) -> Format:
        largest = max(format.block[1] or (32 if format.has_trellis else cols), 32)
        if not (groups := [size for size in mlx.GROUPS if size <= largest and cols % size == 0]):
            return as_format("bf16")
        return mlx.affine(next((x for x in mlx.BITS if x >= format.dtype.bits), 8), groups[-1])

    def review(self, formats: Mapping[ParameterRef, Format], compute: Format | None) -> None:
        if not any(format.is_scaled for format in formats.values()):
            raise InputError(
                "no layer of this model has scales; use --to float, which mlx-lm loads"
            )
        if any(ref.parameter.is_meta for ref, each in formats.items() if each == mlx.NVFP4):
            raise InputError(
                f"most weights are too small for the scales of {mlx.NVFP4}; use mxfp4 or {USUAL}"
            )

    def flaw(self, family: list[ParameterRef]) -> str | None:
        if (weight := scaled_weight(family[0])) is None:
            return None
        if weight.format.has_trellis:
            return f"{weight.format} has trellis codes, which cannot be converted exactly"
        has_order = storage_of(weight).transform is not None
        is_held = not has_order and self.holds(weight.format, input_width(family[0]))
        return None if is_held else describe_storage(weight)

    def sizes(self, original: FloatModel, recipe: Recipe, tokenizer: Any) -> FileSizes:
        return _Sizes(self._placed, self._dtype, {ref.name for ref in original.parameter_refs})

    def settle(self, weights: list[ParameterRef]) -> None:
        """Rounds scales, offsets and plain parameters to the dtype that mlx-lm will compute in."""
        self._rounds = bool(weights)
        for ref in (each for each in weights if each.name in self._placed):
            placement, weight = self._placed[ref.name], scaled_weight(ref)
            if weight is None and not ref.name.endswith(_FLOAT32):
                values = exact_values(ref.parameter)
                rounded = placement.from_file(placement.to_file(values).to(self._dtype))
                if not rounded.float().equal(values.float()):
                    ref.set(rounded.to(ref.parameter.device, ref.parameter.dtype))
            elif weight is not None and not weight.format.dtype.is_floating_point:
                matrix: Any = ref.as_matrix(weight.detach())
                fields = _rounded(mlx.as_affine(take_apart(matrix)), self._dtype)
                set_matrix(ref, assemble(fields, (*matrix.shape,)))

    def write(self, model: Any, output: Output) -> None:
        language = _language_of(model)
        prefix = NESTED if ARCHITECTURES[language.model_type].is_nested else ""
        stored: dict[str, torch.Tensor] = {}
        layers: dict[str, Any] = {}
        for placement in placements(model, language).values():
            ref, names = placement.ref, [prefix + name for name in placement.names]
            if (weight := scaled_weight(ref)) is None:
                values = to_numpy(placement.to_file(exact_values(ref.parameter)).contiguous())
                for name, piece in zip(names, placement.split(values), strict=True):
                    stored[name] = narrowest(to_torch(piece))
                continue
            matrix: Any = ref.as_matrix(weight.detach())
            names = [name.removesuffix(".weight") for name in names]
            layers |= dict.fromkeys(names, mlx.settings_of(weight.format))
            for part, array in mlx.write(take_apart(matrix)).items():
                pieces = placement.split(array.reshape(*matrix.shape[:-1], -1))
                stored |= {f"{k}.{part}": to_torch(x) for k, x in zip(names, pieces, strict=True)}
        language.dtype = self._give_one_dtype(stored)
        # A large budget packs no layer. mlx-lm applies these only to layers that have scales.
        every: list[Any] = [*layers.values()] or [mlx.settings_of(USUAL)]
        usual = max(every, key=every.count)
        settings = usual | {name: each for name, each in layers.items() if each != usual}
        # mlx-lm reads the first key. The hub reads the second, and transformers refuses it.
        config = config_for_mlx(language) | {
            "quantization": settings,
            "quantization_config": settings,
        }
        save_folder(self.name, model, meta_model.skeleton(language), stored, output, config)

    def _give_one_dtype(self, stored: dict[str, torch.Tensor]) -> torch.dtype:
        """Casts the floats so that mlx-lm computes in one dtype, and returns that."""
        floats = {k: x for k, x in stored.items() if x.is_floating_point()}
        stored |= {name: floats.pop(name).float() for name in [*floats] if name.endswith(_FLOAT32)}

        def fits(name: str, dtype: torch.dtype) -> bool:
            return floats[name].to(dtype).float().equal(floats[name].float())

        if self._rounds or all(fits(name, self._dtype) for name in floats):
            stored |= {name: values.to(self._dtype) for name, values in floats.items()}
            return self._dtype
        warnings.warn(
            f"{as_dtype(self._dtype)} does not hold this model's scales and floats exactly, so "
            "mlx-lm will compute in float32; `fewbits quantize ORIGINAL --to mlx` makes a model "
            "that runs in 16 bits",
            stacklevel=1,
        )
        # The norms widen every activation, so the large tensors need not be wide.
        stored |= {name: values.float() for name, values in floats.items() if values.ndim == 1}
        for layer in (name.removesuffix("biases") for name in floats if name.endswith(".biases")):
            pair = narrowest(torch.stack([floats[f"{layer}scales"], floats[f"{layer}biases"]]))
            stored[f"{layer}scales"], stored[f"{layer}biases"] = map(torch.clone, pair)
        return torch.float32


def _language_of(model: Any) -> Any:
    """Returns the language model's config, with the tie that the model really has."""
    language = language_config(model.config)
    language.tie_word_embeddings = "lm_head.weight" in meta_model.real_ties(model)
    return language


def _rounded(fields: Fields, dtype: torch.dtype) -> Fields:
    """Rounds affine scales and offsets to `dtype`, and keeps the middle of each grid in place."""

    def rounded(values: Array) -> Array:
        return torch.from_numpy(values).to(dtype).float().numpy()

    scale = rounded(fields.scale)
    offset = fields.arrays["offset"] + (fields.scale - scale) * (fields.format.dtype.max / 2)
    return mlx.with_exact_scales(replace(fields, scale=scale, offset=rounded(offset)))


def _data_bytes(placement: Placement, format: Format | None, itemsize: int) -> int:
    count = placement.ref.parameter.numel()
    if not (settings := format and mlx.settings_of(format)):
        return count * itemsize
    scale_bytes = 2 * itemsize if settings["mode"] == "affine" else 1
    return int(count * settings["bits"] // 8 + count // settings["group_size"] * scale_bytes)


def usual_bytes(skeleton: Any) -> int:
    """Returns the least size of the tensors in mlx-lm's default conversion of a 16-bit model."""
    return sum(
        _data_bytes(each, USUAL if len(each.shape) > 1 and each.shape[-1] % 64 == 0 else None, 2)
        for each in placements(skeleton, language_config(skeleton.config)).values()
    )


class _Sizes:
    """The sizes of an MLX folder's weights."""

    def __init__(self, placed: dict[str, Placement], dtype: torch.dtype, parameters: set[str]):
        self._placed, self._itemsize, self._parameters = placed, dtype.itemsize, parameters

    def of_weight(self, ref: ParameterRef, values: torch.Tensor, format: Format | None) -> int:
        if (placement := self._placed.get(ref.name)) is None:
            return 0
        entries = sum(_ENTRY_BYTES + len(NESTED + name) for name in placement.names)
        data = _data_bytes(placement, format, 4 if ref.name.endswith(_FLOAT32) else self._itemsize)
        return data + entries * (3 if format and format.is_scaled else 1)

    def of_the_rest(self) -> int:
        buffers = (x.ref for name, x in self._placed.items() if name not in self._parameters)
        return _HEADER_BYTES + sum(self.of_weight(ref, ref.parameter, None) for ref in buffers)
