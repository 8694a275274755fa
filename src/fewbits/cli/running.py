"""What `generate`, `chat` and `serve` share: their options, and loading a model with its draft."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewbits.checkpoints.sources import check_source, is_gguf, located
from fewbits.cli import options
from fewbits.cli.render.terminal import complain, track
from fewbits.errors import InputError
from fewbits.numeric.choices import as_method
from fewbits.numeric.recipes import Recipe
from fewbits.runtime.requests import Settings

# A draft that is not quantized gets this format, which needs no calibration to guess well.
_DRAFT_FORMAT = "int6:g32"

Model = Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")]
Weights = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="Quantize a float model in memory first, to a format such as iq4 or int8. Default: "
        "the model runs as it is stored.",
    ),
]
Embeddings = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="The format of embeddings and a tied head. Default: int8:g32 with --weights.",
    ),
]
Compute = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="The type that quantized layers multiply in, such as int8:g32 or fp32. Default: the "
        "saved one, or else the fastest.",
    ),
]
Draft = Annotated[
    str,
    Option(
        metavar="MODEL|lookup|none",
        help="The draft for speculative decoding: a smaller model with the same tokenizer, or "
        "lookup in the text so far. It changes the speed, and never the reply.",
    ),
]
Context = Annotated[
    int | None,
    Option(
        min=2,
        metavar="N",
        help="The most tokens of a prompt and its reply. Default: the model's own, with its RoPE "
        "scaling.",
    ),
]
MaxNewTokens = Annotated[int, Option(min=1, metavar="N", help="The most tokens to generate.")]
Temperature = Annotated[
    float | None, Option(min=0, metavar="T", help="Sample at this temperature. 0 is greedy.")
]
TopK = Annotated[int | None, Option(min=0, metavar="K", help="Sample from the K likeliest tokens.")]
TopP = Annotated[
    float | None,
    Option(min=0, max=1, metavar="P", help="Sample from the likeliest tokens that add up to P."),
]
Seed = Annotated[int | None, Option(min=0, max=2**63, metavar="N", help="The seed for sampling.")]


def settings_of(
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
) -> Settings:
    """Returns the settings of a reply, which is sampled if any of the three is given."""
    is_greedy = (temperature, top_k, top_p) == (None, None, None)
    return Settings(max_new_tokens, 0 if is_greedy else temperature, top_k, top_p, seed=seed)


class Runnable:
    """A model to run. The constructor checks the options, and does not import torch."""

    def __init__(
        self,
        source: str,
        draft: str,
        recipe_file: Path | None,
        method: str,
        device: str,
        **types: str | None,
    ) -> None:
        self._recipe, self._method = options.build_recipe(recipe_file, **types), as_method(method)
        self._device, self._compute, self._kv_cache = device, types["compute"], types["kv_cache"]
        self._names_weights = "weights" in options.recipe_settings(recipe_file, **types)
        others = (value for name, value in types.items() if name not in ("compute", "kv_cache"))
        self._changes_more = any([recipe_file, *others])
        self.source, self._draft = located(source), draft.strip().lower()
        check_source(self.source)
        if self.has_draft_model:
            self._draft = located(draft)
            check_source(self._draft)

    @property
    def has_draft_model(self) -> bool:
        return self._draft not in ("lookup", "none")

    def describe(self) -> tuple[Any, Any]:
        """Returns the config and the tokenizer, after checking that the draft has that one too."""
        from fewbits.checkpoints.tokenizers import load_tokenizer
        from fewbits.inference.chat import require_language_model
        from fewbits.models import load

        config, tokenizer = load.load_config(self.source), load_tokenizer(self.source)
        if load.is_quantized(config) and self._changes_more:
            raise InputError(
                f"{self.source} is already quantized; only --compute and --kv-cache can change"
            )
        if self.has_draft_model:
            require_language_model(load.load_config(self._draft), self._draft)
            if load_tokenizer(self._draft).get_vocab() != tokenizer.get_vocab():
                raise InputError(
                    f"{self._draft} has another tokenizer than {self.source}, and so cannot draft"
                )
        return config, tokenizer

    def load(self, is_causal: bool = True) -> Any:
        """Loads the model, and quantizes it in memory if an option gives a format."""
        recipe = self._recipe
        if not self._names_weights:
            recipe = options.with_default_weights(recipe, is_causal)
        wanted = recipe if self._changes_more or self._compute else None
        return self._load(self.source, wanted, self._method, self._compute, self._kv_cache)

    def load_draft(self) -> Any:
        """Returns the `draft` argument of `generate`."""
        if not self.has_draft_model:
            return None if self._draft == "none" else self._draft
        return self._load(self._draft, Recipe(_DRAFT_FORMAT, _DRAFT_FORMAT), "nearest", None, None)

    def _load(
        self,
        source: str,
        recipe: Recipe | None,
        method: str,
        compute: str | None,
        kv_cache: str | None,
    ) -> Any:
        from fewbits.models import load
        from fewbits.workflows.quantize_model import quantize_model

        if load.is_quantized(load.load_config(source)):
            # llama.cpp rounds activations to 8 bits too, so a GGUF file loses no more by it here.
            compute = compute or ("auto" if is_gguf(source) else None)
            return load.load_model(source, self._device, compute, kv_cache=kv_cache)
        model = load.load_model(source, self._device, kv_cache=kv_cache)
        if recipe:
            return quantize_model(model, recipe, method, track=track)
        complain(
            f"{source} is not quantized, and runs as it is; for speed add --weights int8, or save "
            f"a smaller one with `fewbits quantize {source} -o FOLDER`",
            "note",
        )
        return model
