"""The options that `generate`, `chat` and `serve` share."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

from fewbits.cli import options
from fewbits.runtime.requests import Settings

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
MaxNewTokens = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="The most tokens of a reply. Default: 256 for generate and 1024 for chat, or 8192 if "
        "the model reasons first.",
    ),
]
REASONING_TOKENS = 8192
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")]
Think = Annotated[
    bool | None,
    Option(
        "--think/--no-think",
        help="Whether a model that can reason does so before it answers. Default: as its chat "
        "template has it.",
        show_default=False,
    ),
]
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
