"""The fields of each request.

A field is declared if it is honoured, and listed in `ignored` if it cannot change the reply. Any
other is refused by name, and a null counts as no field. Validation stops at the first error of each
list or mapping, since collecting a million errors takes gigabytes.
"""

from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from fewbits.utils.limits import REQUEST_INPUTS, REQUEST_MESSAGES, REQUEST_TOOLS

_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Count = Annotated[int, Field(ge=0, le=20)]
_Ids = _List[Annotated[int, Field(ge=0, lt=2**31)]]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
# The tags of the unions' members. They appear in an error's path, and mean nothing to a client.
TAGS = _TEXT, _TEXTS, _IDS, _LISTS = "<text>", "<texts>", "<ids>", "<lists>"


def _form_of_texts(given: object) -> str | None:
    return _TEXT if isinstance(given, str) else _TEXTS if isinstance(given, list) else None


def _form_of_inputs(given: object) -> str | None:
    if isinstance(given, list):
        return {int: _IDS, str: _TEXTS, list: _LISTS}.get(type(given[0]) if given else int)
    return _form_of_texts(given)


def _by_form(form: Any, expected: str) -> Discriminator:
    """Validates only the member of a union that the client meant, so that its error is the one."""
    message = f"Input should be {expected}"
    return Discriminator(form, custom_error_type="wrong_form", custom_error_message=message)


_Inputs = Annotated[
    Annotated[str, Tag(_TEXT)]
    | Annotated[_Ids, Tag(_IDS)]
    | Annotated[_List[str], Field(max_length=REQUEST_INPUTS), Tag(_TEXTS)]
    | Annotated[_List[_Ids], Field(max_length=REQUEST_INPUTS), Tag(_LISTS)],
    _by_form(_form_of_inputs, "a string or a list of token ids, or a list of either"),
]
_Stops = Annotated[
    Annotated[_Stop, Tag(_TEXT)] | Annotated[_List[_Stop], Field(max_length=64), Tag(_TEXTS)],
    _by_form(_form_of_texts, "a string or a list of strings"),
]
_BiasedId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Biases = Annotated[
    dict[_BiasedId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)
]


def as_list(inputs: _Inputs) -> list[Any]:
    """Returns each text or sequence of ids."""
    is_one = isinstance(inputs, str) or not inputs or isinstance(inputs[0], int)
    return [inputs] if is_one else [*inputs]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _relevant(cls, given: object) -> object:
        """Drops nulls and ignored fields, and keeps enough of the rest to hold any unknown one."""
        if type(given) is not dict:
            return given
        kept = ((k, v) for k, v in given.items() if v is not None and k not in cls.ignored)
        return dict(islice(kept, len(cls.model_fields) + 1))


class Request(_Fields):
    model: str | None = None
    user: str | None = None


class StreamOptions(_Fields):
    ignored = ("include_obfuscation",)  # It pads the events.
    include_usage: bool = False


class Generation(Request):
    # These label a request, store it, or make it faster. The last two are llama.cpp's and Ollama's.
    ignored = (
        "metadata",
        "store",
        "service_tier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "cache_prompt",
        "keep_alive",
    )
    safety_identifier: str | None = None  # OpenAI's newer name for `user`
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stops = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: _Biases = {}
    stream: bool = False
    stream_options: StreamOptions | None = None


class Completion(Generation):
    prompt: _Inputs
    echo: bool = False
    logprobs: _Count | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


_CACHE_MARKS = "prompt_cache_breakpoint", "cache_control"  # OpenAI's, and Anthropic's


class Part(_Fields):
    ignored = (*_CACHE_MARKS, "annotations")
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Called(_Fields):
    ignored = ("parsed_arguments",)  # The openai client adds this copy of the arguments.
    name: str
    arguments: str


class ToolCall(_Fields):
    ignored = ("index",)  # A client may send a call back as it was streamed.
    id: str
    type: Literal["function"] = "function"
    function: Called


_Content = Annotated[
    Annotated[str, Tag(_TEXT)] | Annotated[_List[Part], Tag(_TEXTS)],
    _by_form(_form_of_texts, "a string or a list of text parts"),
]


class Message(_Fields):
    # OpenAI, its client and LiteLLM add the last three to a reply, and no model reads them.
    ignored = (*_CACHE_MARKS, "annotations", "parsed", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and Ollama's name for it
    name: str | None = None
    tool_calls: _List[ToolCall] = []
    tool_call_id: str | None = None


class Function(_Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Fields):
    ignored = _CACHE_MARKS
    type: Literal["function"]
    function: Function


class ResponseFormat(_Fields):
    type: Literal["text"]


class Chat(Generation):
    messages: Annotated[_List[Message], Field(min_length=1, max_length=REQUEST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Count | None = None
    tools: Annotated[_List[Tool], Field(max_length=REQUEST_TOOLS)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: _Effort | None = None
    # These take only the values that ask for nothing.
    response_format: ResponseFormat | None = None
    modalities: _List[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"
    function_call: Literal["auto", "none"] = "none"


class Embeddings(Request):
    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
