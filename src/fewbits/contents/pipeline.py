"""The description of an embedding model: everything between a text and its vector.

The names are those of sentence-transformers. `embedding.py` finds a source's description.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from fewbits.errors import InputError
from fewbits.utils.files import is_inner_path
from fewbits.utils.schemas import read_json

if TYPE_CHECKING:
    import torch

MODULES = "modules.json"
# Each mode of pooling, with the flag that selects it in older configs.
POOLING_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True, eq=False)
class Dense:
    """Computes `activation(x @ weight.T + bias) + x @ residual.T`, with float32 tensors."""

    weight: "torch.Tensor"
    bias: "torch.Tensor | None" = None
    activation: str = "Identity"  # a class of torch.nn
    residual: "torch.Tensor | None" = None


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: "torch.Tensor"
    bias: "torch.Tensor"


@dataclass(frozen=True)
class Normalize:
    """Scales a vector to length 1."""


Step = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class Pipeline:
    """The defaults suit a transformer that comes with no description."""

    pooling: tuple[str, ...] = ("mean",)  # The vectors of several modes are concatenated.
    steps: tuple[Step, ...] = (Normalize(),)  # what follows pooling, in order
    truncate_dim: int | None = None  # the values that are kept of the last step's vector
    max_seq_length: int | None = None  # the tokens that a longer input is cut to, if any is cut
    do_lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    # If it is not None, a text enters the chat template, which gets these arguments. A "format" of
    # "structured" among them makes each message's content a list of parts.
    chat_template: Mapping[str, Any] | None = None

    @property
    def prompt(self) -> str:
        """The text that goes before every input, unless a request names another prompt."""
        return "" if self.default_prompt_name is None else self.prompts[self.default_prompt_name]


@dataclass(frozen=True)
class CrossEncoder:
    """A model that takes a pair of texts, such as a reranker.

    Its score is the end of the pipeline if that pools, and otherwise comes from its own logits.
    """

    pipeline: Pipeline = Pipeline(pooling=(), steps=())
    # A language model's score is the logit of its token for yes, less that of any token for no.
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Module:
    """An entry of modules.json."""

    type: str
    path: str  # its folder within the model's, or "" for the model's own

    @property
    def kind(self) -> str:
        """The class's short name. A class of another library keeps its full name."""
        is_known = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_known else self.type


def listed_modules(folder: Path) -> list[Module]:
    """Returns the entries of a folder's modules.json, or none if it has no such file."""
    if not (file := folder / MODULES).is_file():
        return []
    modules = []
    for module in read_json(file, list[Module]):
        if not is_inner_path(module.path):
            raise InputError(f"{file} names {module.path!r:.80}, which is outside its folder")
        modules.append(Module(module.type, "/".join(PureWindowsPath(module.path).parts)))
    return modules


def transformer_folder(folder: Path) -> Path:
    """Returns the folder with config.json, which older models keep in a subfolder."""
    modules = listed_modules(folder)
    return folder / modules[0].path if modules and modules[0].kind == "Transformer" else folder
