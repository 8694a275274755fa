"""The kinds of file that a model can be saved as: what each can hold, and writing it."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf as library
import numpy as np
import torch
from torch import nn

import fewbits
from fewbits.algorithms.methods import quantize
from fewbits.checkpoints.assembly import assemble, take_apart, to_torch
from fewbits.checkpoints.foreign import compressed_tensors_writer, gguf
from fewbits.checkpoints.outputs import EXPORTED_BY, recipe_file, require_replaceable
from fewbits.models import folders, gguf_models, gguf_tokenizers, skeletons
from fewbits.models.packing import as_weight
from fewbits.models.plugin import narrowest
from fewbits.numeric.files import staged
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.structure.slots import Slot, slots
from fewbits.tensors.tensor import Tensor


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    tokenizer: Any
    recipe: Recipe | None = None  # to save beside the model


class Target:
    """fewbits' own format, which holds everything. The others are its subclasses."""

    name = "fewbits"
    # For a budget. All have fast kernels; of the grids of 4 bits, iq4 loses least.
    candidates: tuple[str, ...] = (
        "int2:g64", "int2:g32", "int3:g64", "int3:g32", "iq4:g128", "iq4:g64", "iq4:g32",
        "int5:g128", "int5:g64", "int5:g32", "int6:g128", "int6:g64", "int6:g32", "int7:g64",
        "int8:g64", "int8:g32", "bf16", "fp16",
    )  # fmt: skip

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        """Raises if it cannot describe a model of this structure."""

    def holds(self, slot: Slot, format: Format) -> bool:
        """Whether it stores this weight in this very format."""
        return True

    def nearest(self, slot: Slot, format: Format) -> Format:
        return format

    def is_exact(self, slot: Slot, weight: Tensor) -> bool:
        """Whether it can store these values, be that in more bytes."""
        return True

    def family(self, slot: Slot) -> str:
        """Weights of one family must have one format."""
        return slot.name

    def extra_bytes(self, skeleton: Any, tokenizer: Any) -> int:
        """At most what its weight files take beyond ours."""
        return 0

    def settle(self, weights: list[Slot]) -> None:
        """Changes what quantizing left in a form that it cannot hold."""

    def write(self, model: Any, output: Output) -> None:
        folders.write_folder(model, output.path, output.tokenizer, output.overwrite, output.recipe)


def _cols(slot: Slot) -> int:
    return slot.as_matrix(slot.parameter.detach()).shape[-1]


def _scaled(slot: Slot) -> Tensor | None:
    weight = slot.parameter
    return weight if isinstance(weight, Tensor) and weight.format.is_scaled else None


def _values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, Tensor):  # which may stand for a narrower float than its values need
        tensor = (
            tensor.to(torch.float32).dequantize() if tensor.format.is_scaled else tensor.float()
        )
    return tensor.cpu()


def _is_wide_float(format: Format) -> bool:
    return not format.is_scaled and format.dtype.name in ("float16", "bfloat16", "float32")


class Float(Target):
    """An ordinary transformers model, in the narrowest float that holds every value."""

    name = "float"

    def write(self, model: Any, output: Output) -> None:
        state = self._state(model)
        kinds = {tensor.dtype for tensor in state.values() if tensor.is_floating_point()}
        config = skeletons.unquantized(model.config)
        config.dtype = kinds.pop() if len(kinds) == 1 else torch.float32
        self._save(model, config, state, output)

    def _state(self, model: Any, without: frozenset[str] = frozenset()) -> dict[str, torch.Tensor]:
        state, tied = model.state_dict(keep_vars=True), model.all_tied_weights_keys
        repeats = {name for name, source in tied.items() if state.get(name) is state.get(source)}
        kept = (item for item in state.items() if item[0] not in repeats | without)
        return {name: narrowest(_values(tensor)).contiguous() for name, tensor in kept}

    def _save(
        self, model: Any, config: Any, state: dict[str, torch.Tensor], output: Output
    ) -> None:
        require_replaceable(output.path, self.name)
        setattr(config, EXPORTED_BY, fewbits.__version__)
        shell = skeletons.skeleton(config).to(config.dtype)
        shell.config, shell.generation_config = config, getattr(model, "generation_config", None)
        with staged(output.path, output.overwrite) as temporary:
            folders.fill(temporary, shell, output.tokenizer, output.recipe, state)


class CompressedTensors(Float):
    """Linear layers stay packed. Runtimes want all else as floats, so that is decoded."""

    name = "compressed-tensors"
    candidates = "int4:g128", "int4:g64", "int4:g32", "int8:g128", "int8:g64", "int8:g32", "bf16"

    def _stays_packed(self, slot: Slot) -> bool:
        return len(slot.places) == 1 and isinstance(slot.places[0].module, nn.Linear)

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        for slot in slots(skeleton):
            if (
                slot.role == "weights"
                and slot.kind != "convolution"
                and not self._stays_packed(slot)
            ):
                raise ValueError(
                    f"compressed-tensors packs Linear layers alone, and {slot.name} belongs to "
                    f"{type(slot.places[0].module).__name__}; use --to fewbits or float"
                )

    def holds(self, slot: Slot, format: Format) -> bool:
        is_packed = self._stays_packed(slot) and compressed_tensors_writer.holds(
            format, _cols(slot)
        )
        return is_packed or _is_wide_float(format)

    def nearest(self, slot: Slot, format: Format) -> Format:
        if not self._stays_packed(slot):
            return as_format("bfloat16")
        return compressed_tensors_writer.nearest(format, _cols(slot))

    def is_exact(self, slot: Slot, weight: Tensor) -> bool:
        if not (self._stays_packed(slot) and weight.format.is_scaled):
            return True
        return self.holds(slot, weight.format) and weight._cell.encoded.order is None

    def family(self, slot: Slot) -> str:
        return re.sub(r"\.[kv]_proj\.", ".q_proj.", slot.name).replace(".up_proj.", ".gate_proj.")

    def write(self, model: Any, output: Output) -> None:
        packed: dict[str, torch.Tensor] = {}
        schemes, families = {}, set()
        for slot in filter(self._stays_packed, slots(model)):
            module, weight = slot.places[0].module_name, _scaled(slot)
            if weight is not None:
                fields, compute = take_apart(weight), weight._arithmetic.compute
                stored, schemes[module] = compressed_tensors_writer.write(fields, compute)
                packed |= {f"{module}.{key}": to_torch(values) for key, values in stored.items()}
            families.add((self.family(slot), repr(schemes.get(module))))
        if not schemes:
            raise ValueError("no linear layer of this model has scales; use --to float")
        name, kinds = Counter(family for family, _ in families).most_common(1)[0]
        if kinds > 1:
            warnings.warn(
                f"vLLM joins {name} with its neighbours, and needs them in one format", stacklevel=1
            )
        state = self._state(model, frozenset(f"{module}.weight" for module in schemes)) | packed
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
        config = skeletons.unquantized(model.config)
        config.dtype = torch.float32  # or loaders would round the scales
        ignored = [name for name in linear if name not in schemes]
        config.quantization_config = compressed_tensors_writer.settings_of(schemes, ignored)
        self._save(model, config, state, output)


class Gguf(Target):
    name = "gguf"
    candidates = "iq4:g32", "int5:g32", "int8:g32", "bf16", "fp16"

    def _writer(self, model: Any, tokenizer: Any) -> library.GGUFWriter:
        writer = gguf_models.new_writer(model)
        if tokenizer is None:
            raise ValueError("a GGUF file needs the model's tokenizer, and this model has none")
        gguf_tokenizers.write(writer, tokenizer, model)
        return writer

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # until it is written
            self._writer(skeleton, tokenizer)

    def holds(self, slot: Slot, format: Format) -> bool:
        return gguf.holds(format, _cols(slot)) or _is_wide_float(format)

    def nearest(self, slot: Slot, format: Format) -> Format:
        return gguf.nearest(format, _cols(slot))

    def is_exact(self, slot: Slot, weight: Tensor) -> bool:
        if not weight.format.is_scaled or self.holds(slot, weight.format):
            return weight._cell.encoded.order is None
        return gguf.write(take_apart(weight)) is not None

    def extra_bytes(self, skeleton: Any, tokenizer: Any) -> int:
        with (
            TemporaryDirectory(prefix="fewbits-") as scratch,
            warnings.catch_warnings(action="ignore"),
        ):
            _finish(self._writer(skeleton, tokenizer), Path(scratch, "header"))
            header = Path(scratch, "header").stat().st_size
        return header + sum(2 * p.numel() for p in skeleton.parameters() if p.ndim == 1)

    def settle(self, weights: list[Slot]) -> None:
        """One tiny scale makes all of a tensor's float32, but GGUF's are float16."""
        for slot in weights:
            weight = _scaled(slot)
            if weight is not None and not self.holds(slot, weight.format):
                fields = take_apart(weight)
                if np.abs(fields.scale).max() > np.finfo(np.float16).max:
                    raise ValueError(f"{slot.name} is too large for GGUF's float16 scales")
                format = Format(fields.format, scale_dtype="float16")
                narrow = replace(fields, format=format, scale=fields.scale.astype(np.float16))
                slot.set(as_weight(assemble(narrow), weight._dtype, weight._arithmetic))

    def write(self, model: Any, output: Output) -> None:
        require_replaceable(output.path, self.name)
        writer, sizes = self._writer(model, output.tokenizer), Counter[str]()
        names = {ours: theirs for theirs, ours in gguf_models.names(model.config).items()}
        for slot in slots(model):
            if (weight := _scaled(slot)) is None:
                kind, rows = gguf.write_floats(_values(slot.parameter).float().numpy())
            else:
                blocks = gguf.write(take_apart(weight))
                assert blocks is not None
                kind, rows = blocks
            order = gguf_models.row_order(model.config, slot.name, len(rows))
            writer.add_tensor(
                names[slot.name], rows if order is None else rows[order], raw_dtype=kind
            )
            sizes[kind.name] += slot.parameter.numel()
        commonest = sizes.most_common(1)[0][0]
        kinds = library.LlamaFileType
        writer.add_file_type(
            getattr(
                kinds, f"MOSTLY_{commonest}", kinds.ALL_F32 if commonest == "F32" else kinds.GUESSED
            )
        )
        with staged(output.path, output.overwrite) as temporary:
            _finish(writer, temporary)
        if output.recipe is not None:
            output.recipe.save(recipe_file(output.path), overwrite=output.overwrite)


def _finish(writer: library.GGUFWriter, path: Path) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


TARGETS = {kind.name: kind() for kind in (Target, Gguf, CompressedTensors, Float)}


def require_held(target: Target, skeleton: Any, recipe: Recipe) -> None:
    for slot in slots(skeleton):
        if (format := slot.format_in(recipe)) and not target.holds(slot, format):
            raise ValueError(
                f"{target.name} cannot hold {slot.name} in {format}; "
                f"the nearest format that it can is {target.nearest(slot, format)}"
            )


@dataclass(frozen=True)
class Requantized:
    name: str
    before: Format
    after: Format
    error: float  # relative to the values that it had


def make_exact(target: Target, model: Any, may_requantize: bool) -> list[Requantized]:
    """Afterwards `target` can store each of the model's values."""
    changes = []
    for slot in slots(model):
        weight = slot.parameter
        if not isinstance(weight, Tensor) or target.is_exact(slot, weight):
            continue
        format = target.nearest(slot, weight.format)
        if not may_requantize:
            order = ", in an order of its own" * (weight._cell.encoded.order is not None)
            raise ValueError(
                f"{target.name} cannot hold the values of {slot.name} ({weight.format}{order}); "
                f"the nearest format is {format}. Pass --requantize to round them again, or "
                f"quantize the original with --to {target.name}"
            )
        values = _values(weight)
        again = quantize(values, format, "search" if format.is_scaled else "nearest")
        error = float((again.dequantize() - values).norm() / values.norm().clamp(min=1e-30))
        changes.append(Requantized(slot.name, weight.format, format, error))
        slot.set(as_weight(again, weight._dtype, weight._arithmetic))
    names = {change.name for change in changes}
    target.settle([slot for slot in slots(model) if slot.name in names])
    return changes
