"""The fields of each request. Any other field is refused, and a null counts as no field."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Count = Annotated[int, Field(ge=0, le=20)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Inputs = str | list[_Id] | list[str] | list[list[_Id]]


def as_list(inputs: Inputs) -> list[Any]:
    """Returns each text or sequence of ids."""
    is_one = isinstance(inputs, str) or not inputs or isinstance(inputs[0], int)
    return [inputs] if is_one else [*inputs]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {k: v for k, v in given.items() if v is not None} if type(given) is dict else given


class Request(_Fields):
    model: str | None = None
    user: str | None = None  # It only labels a request.


class StreamOptions(_Fields):
    include_usage: bool = False


class Generation(Request):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    stream: bool = False
    stream_options: StreamOptions | None = None


class Completion(Generation):
    prompt: Inputs
    echo: bool = False
    logprobs: _Count | None = None
    best_of: Literal[1] = 1


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class Called(_Fields):
    name: str
    arguments: str


class ToolCall(_Fields):
    id: str
    type: Literal["function"] = "function"
    function: Called
    index: int | None = None  # A client may send a call back as it was streamed.


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Function(_Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class ResponseFormat(_Fields):
    type: Literal["text"]


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Count | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: ResponseFormat | None = None
    store: Literal[False] = False


class Embeddings(Request):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
