"""What the requests of all protocols share.

A field is declared if it is honoured, and listed in `ignored` if it cannot change the reply. Any
other is refused by name, and a null counts as no field. Validation stops at the first error of each
list or mapping, since collecting a million errors takes gigabytes.
"""

from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from fewbits.utils.limits import REQUEST_INPUTS

_T = TypeVar("_T")
_Some = TypeVar("_Some")
List = Annotated[list[_T], Field(fail_fast=True)]
# The tag of a union's member is in angle brackets, by which it is left out of an error's path.
TEXT, LIST, OBJECT = Tag("<text>"), Tag("<list>"), Tag("<object>")
_IDS, _LISTS = Tag("<ids>"), Tag("<lists>")


def _by(tag_of: Any, expected: str) -> Discriminator:
    """Validates only the member of a union that the client meant, so that its error is the one."""
    return Discriminator(tag_of, custom_error_type="wrong_form", custom_error_message=expected)


def _form(given: object) -> str | None:
    tags: dict[type, str] = {str: TEXT.tag, list: LIST.tag, dict: OBJECT.tag}
    return tags.get(type(given))


def by_form(expected: str) -> Discriminator:
    """Tells a union's members apart by their tags TEXT, LIST and OBJECT."""
    return _by(_form, f"Input should be {expected}")


def by_type(tags: dict[str | None, str]) -> Discriminator:
    """Tells objects apart by their `type`. tags: the tag for each type, and under None for none."""

    def tag_of(given: object) -> str | None:
        kind = given.get("type") if isinstance(given, dict) else ""
        return tags.get(kind) if isinstance(kind, str | None) else None

    return _by(tag_of, f"Input should be an object of type {' or '.join(filter(None, tags))}")


def _form_of_inputs(given: object) -> str | None:
    if isinstance(given, list):
        return {int: _IDS.tag, str: LIST.tag, list: _LISTS.tag}.get(
            type(given[0]) if given else int
        )
    return _form(given)


_Ids = List[Annotated[int, Field(ge=0, lt=2**31)]]
Inputs = Annotated[
    Annotated[str, TEXT]
    | Annotated[_Ids, _IDS]
    | Annotated[List[str], Field(max_length=REQUEST_INPUTS), LIST]
    | Annotated[List[_Ids], Field(max_length=REQUEST_INPUTS), _LISTS],
    _by(_form_of_inputs, "Input should be a string or a list of token ids, or a list of either"),
]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Stops = Annotated[List[Stop], Field(max_length=64)]
# OpenAI's two protocols each have their own objects for one named tool, and for some allowed ones.
ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], TEXT]
    | Annotated[
        Annotated[_T, Tag("<one>")] | Annotated[_Some, Tag("<some>")],
        by_type({"function": "<one>", "allowed_tools": "<some>"}),
        OBJECT,
    ],
    by_form("a string or an object"),
]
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
