"""The interface of a kind of file: which formats it holds, and how a model is written to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits.checkpoints.outputs import saving
from fewbits.contents.provenance import Provenance
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.models.save import write_files
from fewbits.modules.carried import pack_carried
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.numeric.formats import Format, suits_width
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.file_sizes import FileSizes, SafetensorsSizes
from fewbits.quantization.mixed_precision import TimeLimit
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import storage_of


@dataclass(frozen=True)
class Output:
    """Where a model is to be written, and what goes with it."""

    path: Path
    overwrite: bool
    tokenizer: Any  # the one that came with the model
    recipe: Recipe | None = None  # if given, it must be saved with the model
    # A GGUF takes it through `gguf.file.provenance.with_provenance`. A budget has left room for it.
    provenance: Provenance | None = None


class Obstacle(NamedTuple):
    """The reason why a weight stays a float in some kind of file."""

    reason: str
    yields_to_override: bool = False
    covers_embeddings: bool = False  # whether a table stays a float too, and is not an error


class Rearranged(NamedTuple):
    """A weight whose rows are not the file's, so that it must be rounded with that in mind."""

    is_exact: Callable[[Tensor], bool]  # tells whether the file's blocks hold a packed matrix
    order: torch.Tensor | None = None  # the order of columns along which its groups must run
    format: Format | None = None  # or else the one format whose groups survive


class Kept(NamedTuple):
    """A tensor that is copied from another file, since it matches none of the model's."""

    name: str
    type: str
    bytes: int
    lossy: bool  # whether it is quantized, which the measured loss does not include
    reason: str


class Target:
    """A kind of file. This base class is fewbits' own format, which holds everything."""

    name = "fewbits"
    needs_packed_weights = True  # whether `convert` refuses a model that is not quantized
    packs_carried = True  # whether `quantize` rounds the tensors that the model only carries
    # A budget chooses among these. All of them have fast kernels.
    candidates: tuple[str, ...] = (
        "int2:g64", "int2:g32", "int3:g64", "int3:g32", "iq4:g128", "iq4:g64", "iq4:g32",
        "int5:g128", "int5:g64", "int5:g32", "int6:g128", "int6:g64", "int6:g32", "int7:g64",
        "int8:g64", "int8:g32", "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "bf16", "fp16",
        "tcq2", "tcq3", "tcq4", "tcq5", "tcq2:residual=1/4", "tcq3:residual=1/4",
        "tcq4:residual=1/4", "tcq5:residual=1/4",
    )  # fmt: skip

    joiner = "vLLM"  # what makes one tensor of a family's weights
    kept: Sequence[Kept] = ()  # known after `check_weights`

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        """Raises if the file cannot describe this model, and warns of what it would leave out."""

    def check_recipe(self, recipe: Recipe) -> None:
        """Sees the recipe after `check`, and raises if the runtime cannot compute as it asks."""

    def check_weights(self, original: FloatModel, run_context: RunContext) -> None:
        """Sees the weights before any is quantized, and raises if the file cannot be of them.

        `obstacles` and `family` may know more afterwards.
        """

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        """Returns, by name, the weights that this kind does not pack in any format."""
        return {}

    def rearranged(self, skeleton: Any) -> dict[str, Rearranged]:
        """Returns, by name, the weights whose columns the file reorders or makes into rows."""
        return {}

    def column_orders(self, skeleton: Any) -> dict[str, torch.Tensor]:
        return {k: x.order for k, x in self.rearranged(skeleton).items() if x.order is not None}

    def pack_carried(
        self, model: Any, recipe: Recipe, tokenizer: Any, file_type: str | None
    ) -> None:
        """Rounds the tensors that a float model only carries, for a file of `file_type`'s size."""
        if self.packs_carried:
            pack_carried(model, recipe)

    def holds(self, format: Format, cols: int) -> bool:
        """Tells whether the file can store a matrix of `cols` inputs in exactly this format."""
        return suits_width(format, cols)

    def nearest(self, format: Format, cols: int) -> Format:
        """Returns the format to suggest in place of one that the file does not hold."""
        return format

    def substitute(self, format: Format, cols: int) -> Format | None:
        """Returns the format that stands in for one which suits other widths only, if any does."""
        return None

    def family(self, ref: ParameterRef) -> str:
        """Returns a key that is shared by the weights which must be stored alike."""
        return ref.name

    def scheme(self, format: Format | None) -> object:
        """Returns a value that is equal for the formats which count as alike in a family."""
        return format

    def review(self, formats: Mapping[ParameterRef, Format], compute: Format | None) -> None:
        """Raises or warns if the runtime would not compute what fewbits does with these formats."""

    def flaw(self, family: list[ParameterRef]) -> str | None:
        """Returns the reason why a family's exact values cannot be stored, if there is one."""
        return None

    def sizes(self, original: FloatModel, recipe: Recipe, tokenizer: Any) -> FileSizes:
        """Returns the sizes that a budget counts with."""
        return SafetensorsSizes(original, recipe)

    def time_limits(self, skeleton: Any, tokenizer: Any, file_type: str) -> Sequence[TimeLimit]:
        """Returns the limits that keep the file about as fast as one of llama.cpp's file types."""
        return ()

    def arithmetic(self, format: Format) -> Arithmetic | None:
        """Returns how the runtime multiplies by weights of this format, if not as fewbits would."""
        return None

    def settle(self, weights: list[ParameterRef]) -> None:
        """Adjusts newly quantized weights whose scales came out in a type that the file lacks."""

    def write(self, model: Any, output: Output) -> None:
        """Saves the model at `output.path`, and any `output.recipe` at its `recipe_file`.

        A folder is written through `saving`, and its config.json needs the key `EXPORTED_BY`. A
        single file is written through `staged`, after `require_replaceable`.
        """
        with saving(output.path, self.name, output.overwrite) as temporary:
            write_files(temporary, model, None, output.recipe)


def input_width(ref: ParameterRef) -> int:
    return ref.as_matrix(ref.parameter.detach()).shape[-1]


def scaled_weight(ref: ParameterRef) -> Tensor | None:
    weight = ref.parameter
    return weight if isinstance(weight, Tensor) and weight.format.is_scaled else None


def is_wide_float(format: Format) -> bool:
    return not format.is_scaled and format.dtype.name in ("float16", "bfloat16", "float32")


def describe_storage(weight: Tensor) -> str:
    has_order = storage_of(weight).order is not None
    return f"{weight.format}, in an order of its own" if has_order else str(weight.format)
