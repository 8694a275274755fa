"""What the requests of all protocols share.

A field is declared if it is honoured, and listed in `ignored` if it cannot change the reply. Any
other is refused by name, and a null counts as no field. Validation stops at the first error of each
list or mapping, since collecting a million errors takes gigabytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from fewbits.utils.limits import REQUEST_INPUTS

_T = TypeVar("_T")
List = Annotated[list[_T], Field(fail_fast=True)]


def _by(tag_of: Callable[[Any], str | None], expected: str) -> Discriminator:
    """A tag is in angle brackets, by which it is left out of an error's path."""
    message = f"Input should be {expected}"
    return Discriminator(tag_of, custom_error_type="wrong_form", custom_error_message=message)


@dataclass(frozen=True)
class OneOf:
    """Validates only the member of a union that the client meant, so that its error is the one.

    The members are a string, a list, and objects that differ in their `type`.
    others: describes those that have no `type`, for an error.
    """

    others: str = ""

    def __get_pydantic_core_schema__(self, union: Any, handler: Any) -> Any:
        members = {f"<{index}>": member for index, member in enumerate(get_args(union))}
        tags = {form: tag for tag, member in members.items() for form in _forms(member)}
        types = " or ".join(form for form in tags if isinstance(form, str))
        expected = " or ".join(filter(None, [self.others, types and f"an object of type {types}"]))

        def tag_of(given: object) -> str | None:
            form = given.get("type") if isinstance(given, dict) else type(given)
            return tags.get(form) if isinstance(form, str | type | None) else None

        tagged = reduce(or_, (Annotated[member, Tag(tag)] for tag, member in members.items()))
        return handler.generate_schema(Annotated[tagged, _by(tag_of, expected)])


def _forms(member: Any) -> list[object]:
    """Returns `str`, `list`, or the values that an object's `type` may have."""
    member = get_args(member)[0] if get_origin(member) is Annotated else member
    if (fields := getattr(member, "model_fields", None)) is None:
        return [list if get_origin(member) is list else str]
    if (kind := fields.get("type")) is None:
        return [None]
    return [*get_args(kind.annotation), *([] if kind.is_required() else [None])]


def _form_of_inputs(given: object) -> str:
    first = given[0] if isinstance(given, list) and given else 0
    return f"<{type(first).__name__}s>" if isinstance(given, list) else f"<{type(given).__name__}>"


_Ids = List[Annotated[int, Field(ge=0, lt=2**31)]]
Inputs = Annotated[
    Annotated[str, Tag("<str>")]
    | Annotated[_Ids, Tag("<ints>")]
    | Annotated[List[str], Field(max_length=REQUEST_INPUTS), Tag("<strs>")]
    | Annotated[List[_Ids], Field(max_length=REQUEST_INPUTS), Tag("<lists>")],
    _by(_form_of_inputs, "a string or a list of token ids, or a list of either"),
]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Stops = Annotated[List[Stop], Field(max_length=64)]
ToolMode = Literal["auto", "none", "required"]
JsonObject = dict[str, Any]
CACHE_MARKS = "prompt_cache_breakpoint", "cache_control"  # OpenAI's, and Anthropic's


def as_list(inputs: Inputs) -> list[Any]:
    """Returns each text or sequence of ids."""
    is_one = isinstance(inputs, str) or not inputs or isinstance(inputs[0], int)
    return [inputs] if is_one else [*inputs]


class Fields(BaseModel):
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


class Request(Fields):
    model: str | None = None
    user: str | None = None


class Generation(Request):
    # These label a request, store it, or make it faster. The last two are llama.cpp's and Ollama's.
    ignored: ClassVar[tuple[str, ...]] = (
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
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: int | None = None
    stream: bool = False
