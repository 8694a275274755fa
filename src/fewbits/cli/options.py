"""The options that several commands share. Checking them does not import torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fewbits.checkpoints.outputs import require_replaceable, require_unread
from fewbits.checkpoints.sources import is_gguf, located
from fewbits.errors import InputError
from fewbits.numeric.budgets import Budget
from fewbits.numeric.choices import EFFORTS, METHODS
from fewbits.numeric.formats import as_format
from fewbits.numeric.recipes import Recipe, read_settings
from fewbits.utils.files import is_taken

if TYPE_CHECKING:
    from fewbits.workflows.source_model import SourceModel

# The kinds of file that can be written, and the best recipe that each holds.
KINDS = {
    "fewbits": Recipe("iq4:g32"),
    "gguf": Recipe("iq4:g32", kv_cache=None),
    "compressed-tensors": Recipe("int4:g32", embeddings=None, compute=None, kv_cache=None),
    "mlx": Recipe("uint4:g64:offset", "uint8:g64:offset", compute=None, kv_cache=None),
    "float": Recipe("iq4:g32", compute=None, kv_cache=None),
}
# The weights of a model that writes no text. Such a model has none of its own to calibrate on, and
# an embedding must stay close to those already in an index. At 6 bits, MiniLM barely keeps a mean
# cosine of 0.995, and is only a tenth smaller.
_OTHER_MODELS_WEIGHTS = "int8:g128"
# These kinds of file need a group size that divides every layer's width.
_OTHER_MODELS_WEIGHTS_BY_KIND = dict.fromkeys(("compressed-tensors", "gguf"), "int8:g32")

_GGUF_SIZE = "Q4_K_M"  # the file type that most people download
DEFAULT_SIZES = f"that of iq4:g32, {_GGUF_SIZE} for a GGUF, and mlx-lm's own 4 bits for MLX"
MIXED_NOTE = "chosen for the least loss at the default size; --size or --weights sets others"

KIND_HELP = f"The kind of file: {', '.join(KINDS)}."
MODEL_HELP = "A folder, a GGUF file, or a hub id: org/repo[@REVISION][:Q4_K_M]."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Output = Annotated[  # A Path would lose a final slash.
    str, Option("--output", "-o", metavar="OUT", help="The new folder, or GGUF file, to save to.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the files of a model that was saved there before.")
]
Like = Annotated[
    str | None,
    Option(
        metavar="FILE.gguf",
        help="Write a GGUF of any architecture, with the metadata of this GGUF of the same model.",
    ),
]
Embeddings = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="The format of embeddings and a tied head. Default: int8:g32, unless it is chosen "
        "along with the other formats.",
    ),
]
Compute = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="The type that operands are rounded to in matrix products, such as int8:g32, bf16 or "
        "fp32. Default: auto, which is the fastest.",
    ),
]
Accumulate = Annotated[
    str | None,
    Option(
        metavar="DTYPE",
        help="The type that products are summed in, such as fp16, or the tensor cores to emulate: "
        "a100 or h100. Default: float32.",
    ),
]
Activations = Annotated[
    str | None,
    Option(
        metavar="DTYPE",
        help="The dtype of activations. Default: float32 on a CPU, and bfloat16 on a GPU.",
    ),
]
KvCache = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="The format of the KV cache, such as fp32, fp16, int8 or int4. Default: auto, which "
        "is the fastest that adds little to the weights' loss.",
    ),
]
Method = Annotated[str, Option(metavar="|".join(METHODS), help="How weights are rounded.")]
BestMethod = Annotated[
    str | None,
    Option(metavar="|".join(METHODS), help="How weights are rounded. Default: set by --effort."),
]
EffortName = Annotated[
    str,
    Option(
        metavar="|".join(EFFORTS),
        help="Trade the time of quantizing for loss. It sets the method, calibration tokens and "
        "distillation.",
    ),
]
Device = Annotated[str, Option(metavar="NAME", help="The device to run on, such as cpu or cuda:0.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


@dataclass(frozen=True)
class RecipeOptions:
    weights: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="The format of linear layers, such as tcq4, int4, int8, nf4 or fp8. Default: "
            "iq4:g32 for a causal language model, or a better mix of that size from `quantize`, "
            f"and {_OTHER_MODELS_WEIGHTS} for any other model.",
        ),
    ] = None
    embeddings: Embeddings = None
    compute: Compute = None
    accumulate: Accumulate = None
    activations: Activations = None
    kv_cache: KvCache = None
    recipe_file: Annotated[
        Path | None,
        Option("--recipe", metavar="FILE", help="A TOML recipe. The options above override it."),
    ] = None

    @property
    def types(self) -> dict[str, Any]:
        """The recipe's fields that were given as options."""
        names = "weights", "embeddings", "compute", "accumulate", "activations", "kv_cache"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What the user set in the recipe file and by options. The options take precedence."""
        return (read_settings(self.recipe_file) if self.recipe_file else {}) | self.types

    def recipe(self, kind: str = "fewbits") -> Recipe:
        """Fills in the command's defaults for whatever neither the file nor an option sets."""
        return replace(KINDS[kind], **self.settings)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options as one parameter, which typer cannot do."""
    own = signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    lists = (signature(p.annotation).parameters.values() if p.name in groups else [p] for p in own)
    flat = [p.replace(kind=p.KEYWORD_ONLY) for each in lists for p in each]
    run.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    return run


def output_kind(to: str | None, like: str | None) -> str:
    """Returns the kind of file that --to and --like ask for."""
    name = to if to is not None else "gguf" if like else "fewbits"
    if (kind := name.strip().lower().replace("_", "-")) not in KINDS:
        raise InputError(f"--to takes {', '.join(KINDS)}; not {name!r}")
    if like and kind != "gguf":
        raise InputError(f"--like makes a GGUF file; leave --to {kind} out")
    return kind


def like_source(like: str | None, output: Path) -> str | None:
    """Finds and checks the file of --like."""
    if like is None:
        return None
    if not is_gguf(like := located(like)):
        if not Path(like).exists():
            raise FileNotFoundError(f"there is no file {like}; give a path, or org/repo:Q4_K_M")
        raise InputError(f"{like} is not a GGUF file, which --like takes")
    require_unread(output, Path(like))
    return like


def with_default_weights(
    recipe: Recipe, skeleton: Any, is_causal: bool, kind: str = "fewbits"
) -> Recipe:
    """Returns the recipe with the weights that the commands give this model."""
    from fewbits.quantization.recurrent_layers import with_sensitive_projections_wide

    if is_causal:
        recipe = replace(recipe, weights=KINDS[kind].weights)
        return with_sensitive_projections_wide(recipe, skeleton)
    other = _OTHER_MODELS_WEIGHTS_BY_KIND.get(kind, _OTHER_MODELS_WEIGHTS)
    return replace(recipe, weights=as_format(other))


def default_budget(kind: str, source_model: "SourceModel", given: RecipeOptions) -> Budget | None:
    """Returns the budget of a user who names none, or None if all weights get one format."""
    named = given.settings.keys()
    if not source_model.is_causal or "weights" in named:
        return None
    is_free = named.isdisjoint({"embeddings", "overrides"})
    if kind == "gguf" and is_free:
        return Budget(file_type=_GGUF_SIZE, is_default=True)
    if kind == "mlx":
        from fewbits.models.export.mlx import usual_bytes

        return Budget(usual_bytes(source_model.skeleton) if is_free else None, is_default=True)
    is_mixed = mixes_formats(given, source_model.method, source_model.has_kernels)
    return Budget(is_default=True) if kind == "fewbits" and is_mixed else None


def mixes_formats(given: RecipeOptions, method: str, has_kernels: bool) -> bool:
    """Tells whether `quantize` chooses each tensor's format, for a language model's folder.

    The other methods are meant to be quick. Trellis codes have no kernels of their own for emulated
    sums, or for a device that has no kernels at all.
    """
    is_named = not given.settings.keys().isdisjoint({"weights", "accumulate"})
    return method == "gptq" and has_kernels and not is_named


def default_note(recipe: Recipe, is_causal: bool) -> str:
    """Says which weights were chosen for a user who named none, and why."""
    model = (
        "a causal language model" if is_causal else "a model that is not a causal language model"
    )
    return f"{recipe.weights}, the default for {model}; --weights sets another"


def check_output(output: Path, kind: str, overwrite: bool, source: str) -> None:
    """Raises if writing a model to `output` would fail or would destroy something."""
    if output.suffix.lower() == ".gguf" and kind != "gguf":
        raise InputError(f"{output} would be a {kind} folder; for a GGUF file, pass --to gguf")
    if overwrite and output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} holds the model that is being read; choose another name")
    check_writable(output, overwrite)
    require_replaceable(output, kind)
    require_unread(output, Path(source))


def check_writable(output: Path, overwrite: bool) -> None:
    is_dangling = output.is_symlink() and not output.exists()
    if (is_taken(output) or is_dangling) and not overwrite:
        raise FileExistsError(f"{output} exists; choose another name, or pass --overwrite")
    parent = next(folder for folder in output.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot make {output}: {parent} is not a folder you can write to")
