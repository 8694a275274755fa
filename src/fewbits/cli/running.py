"""What `generate`, `chat` and `serve` share: their options, and loading a model with its draft."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from fewbits.checkpoints.sources import check_source, is_gguf, located
from fewbits.cli import options
from fewbits.cli.render.terminal import complain, track
from fewbits.errors import InputError
from fewbits.numeric.choices import DRAFT_NAMES, as_method
from fewbits.numeric.recipes import Recipe
from fewbits.runtime.requests import Settings

# A draft that is not quantized gets this format, which needs no calibration to guess well.
_DRAFT_FORMAT = "int6:g32"

Model = Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")]
Draft = Annotated[
    str,
    Option(
        metavar="MODEL|auto|lookup|mtp|none",
        help="The draft for speculative decoding: a smaller model with the same tokenizer, lookup "
        "in the text so far, or mtp for the model's own prediction head, which auto takes if there "
        "is one. It changes the speed, and never the reply.",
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
_TopP = Annotated[
    float | None,
    Option(min=0, max=1, metavar="P", help="Sample from the likeliest tokens that add up to P."),
]


@dataclass(frozen=True)
class Sampling:
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", help="Sample at this temperature. 0 is greedy.")
    ] = None
    top_k: Annotated[
        int | None, Option(min=0, metavar="K", help="Sample from the K likeliest tokens.")
    ] = None
    top_p: _TopP = None
    seed: Annotated[
        int | None, Option(min=0, max=2**63, metavar="N", help="The seed for sampling.")
    ] = None

    def settings(self, max_new_tokens: int) -> Settings:
        """Returns the settings of a reply, which is sampled if any of the first three is given."""
        is_greedy = (self.temperature, self.top_k, self.top_p) == (None, None, None)
        temperature = 0 if is_greedy else self.temperature
        return Settings(max_new_tokens, temperature, self.top_k, self.top_p, seed=self.seed)


@dataclass(frozen=True)
class Loading(options.RecipeOptions):
    weights: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="Quantize a float model in memory first, to a format such as iq4 or int8. "
            "Default: the model runs as it is stored.",
        ),
    ] = None
    embeddings: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="The format of embeddings and a tied head. Default: int8:g32 with --weights.",
        ),
    ] = None
    compute: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="The type that quantized layers multiply in, such as int8:g32 or fp32. Default: "
            "the saved one, or else the fastest.",
        ),
    ] = None
    method: options.Method = "search"
    device: options.Device = "cpu"


class Runnable:
    """A model to run. The constructor checks the options, and does not import torch."""

    def __init__(self, source: str, draft: str, loading: Loading) -> None:
        self._loading, self._recipe = loading, loading.recipe()
        as_method(loading.method)  # This raises if there is no such method.
        others = loading.types.keys() - {"compute", "kv_cache"}
        self._changes_more = bool(loading.recipe_file) or any(map(loading.types.get, others))
        self.source, self._draft = located(source), draft.strip().lower()
        check_source(self.source)
        self.has_draft_model = self._draft not in DRAFT_NAMES
        if self.has_draft_model:
            self._draft = located(draft)
            check_source(self._draft)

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

    def processor(self, config: Any) -> Any:
        """Returns what prepares images, or raises if the model can be shown none."""
        from fewbits.checkpoints.images import load_processor
        from fewbits.inference.images import require_images

        processor = load_processor(self.source)
        require_images(config)
        return processor

    def load(self, is_causal: bool = True) -> Any:
        """Loads the model, and quantizes it in memory if an option gives a format."""
        from fewbits.models import load
        from fewbits.modules import meta_model

        recipe, loading = self._recipe, self._loading
        if not (self._changes_more or loading.compute):
            return _load(self.source, None, loading)
        if "weights" not in loading.settings:
            skeleton = meta_model.skeleton(load.load_config(self.source))
            recipe = options.with_default_weights(recipe, skeleton, is_causal)
        return _load(self.source, recipe, loading)

    def load_draft(self) -> Any:
        """Returns the `draft` argument of `generate`."""
        if not self.has_draft_model:
            return self._draft
        loading = Loading(method="nearest", device=self._loading.device)
        return _load(self._draft, Recipe(_DRAFT_FORMAT, _DRAFT_FORMAT), loading)


def _load(source: str, recipe: Recipe | None, loading: Loading) -> Any:
    from fewbits.models import load
    from fewbits.workflows.quantize_model import quantize_model

    if load.is_quantized(load.load_config(source)):
        # llama.cpp rounds activations to 8 bits too, so a GGUF file loses no more by it here.
        compute = loading.compute or ("auto" if is_gguf(source) else None)
        return load.load_model(source, loading.device, compute, kv_cache=loading.kv_cache)
    model = load.load_model(source, loading.device, kv_cache=loading.kv_cache)
    if recipe:
        return quantize_model(model, recipe, loading.method, track=track)
    complain(
        f"{source} is not quantized, and runs as it is; for speed add --weights int8, or save "
        f"a smaller one with `fewbits quantize {source} -o FOLDER`",
        "note",
    )
    return model
