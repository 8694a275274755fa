"""What a request asks of an `Engine`, and what it gets back."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple, Protocol

from fewbits.errors import InputError

FinishReason = Literal["stop", "tool_calls", "length", "cancelled"]
# Takes the reply's tokens so far and the next one's logits, and returns other logits.
Processor = Callable[[list[int], Any], Any]
_LARGEST_SHIFT = 1e30  # of a logit. Much more would overflow float32.


class BusyError(RuntimeError):
    """The queue is full. The same request may succeed later."""


class TooLongError(InputError):
    """A request needs more context or more cache memory than there is."""


class Parser(Protocol):
    """Divides a chat reply into its reasoning, its answer and its tool calls."""

    markers: dict[int, str]  # the text that it is to be given for some tokens
    is_reasoning: bool

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the answer."""

    def feed(self, text: str, is_last: bool) -> "Update": ...


class Structure(NamedTuple):
    """How a chat reply is held to its form, and is read."""

    parser: Callable[[], Parser]
    grammar: str | None = None  # It replaces that of the settings, which it holds as a part.
    reasoning_budget: float = math.inf  # in tokens
    reasoning_end: Sequence[int] = ()  # the tokens that are forced once that is spent
    continues: bool = False  # whether the prompt ends within the answer


@dataclass(frozen=True)
class Settings:
    """How a reply is generated. A setting that is None is the model's own, if it has one."""

    max_new_tokens: int | None = None  # None is as many as fit.
    min_new_tokens: int = field(default=0, kw_only=True)
    temperature: float | None = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report at each position
    scores_prompt: bool = False  # whether the prompt's tokens get log probabilities too
    # The index of the first of those. The tokens before it may come from the cache.
    first_scored: int = field(default=1, kw_only=True)
    # At most one of these holds the text. A grammar is in Lark or GBNF.
    json_schema: dict[str, Any] | bool | None = None
    regex: str | None = None
    grammar: str | None = None
    structure: Structure | None = None  # With it the text starts a turn, and else it goes on.
    clamps_to_context: bool = False  # whether a max_new_tokens that cannot fit is lowered
    cache_scope: Hashable = None  # Only requests of one scope share their prompts' prefixes.

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InputError("each stop must be a string that is not empty")
        if sum(x is not None for x in (self.json_schema, self.regex, self.grammar)) > 1:
            raise InputError("give only one of a JSON schema, a regex and a grammar")
        if not isinstance(self.json_schema, dict | bool | None):
            raise InputError("json_schema must be a dict, such as a class's model_json_schema()")
        if not all(isinstance(x, str | None) for x in (self.regex, self.grammar)):
            raise InputError("a regex or a grammar must be a string")
        for name in "max_new_tokens", "top_k", "seed", "logprobs":
            if not isinstance(value := getattr(self, name), Integral | None):
                raise InputError(f"{name} must be an integer, not {value!r}")
        for name in "presence_penalty", "frequency_penalty":
            if not abs(value := getattr(self, name) or 0) <= _LARGEST_SHIFT:
                raise InputError(f"{name} must be within ±{_LARGEST_SHIFT:g}, not {value}")
        biases = self.logit_bias.values()
        if max(biases, default=0) > _LARGEST_SHIFT or math.isnan(sum(biases)):
            raise InputError(f"each logit_bias must be from -inf to {_LARGEST_SHIFT:g}")
        for name in "max_new_tokens", "min_new_tokens", "temperature", "logprobs":
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}")
        if (self.top_k or 0) < 0:
            raise InputError(f"top-k must be a count of tokens, or 0 for all; not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= (self.min_p or 0) <= 1:
            raise InputError(f"min_p must be from 0 to 1, not {self.min_p}")
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")


class ModelSettings(NamedTuple):
    """What a model's files say about generating."""

    ends: Sequence[int] = ()  # the tokens that end a reply
    stop: Sequence[str] = ()
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    min_new_tokens: int = 0
    min_length: int = 0  # of the prompt and its reply
    max_time: float = math.inf  # in seconds
    # Makes what applies all other settings, from a prompt, its reply's most tokens, and whether
    # they are sampled.
    processor: Callable[[list[int], int, bool], Processor] | None = None
    continues_prompt: bool = True  # An encoder-decoder does not.


class Score(NamedTuple):
    """A token's log probability, and those of the likeliest, before any sampling setting."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class CallPart(NamedTuple):
    """The next part of a tool call. The first has its name."""

    call: int  # its place among the reply's calls
    name: str | None
    arguments: str


class Update(NamedTuple):
    """The next part of a reply. The last one has a reason or an error.

    Its reasoning comes before its text, and that before its calls.
    """

    text: str = ""
    score: Score | None = None
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    reasoning: str = ""
    calls: tuple[CallPart, ...] = ()

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
