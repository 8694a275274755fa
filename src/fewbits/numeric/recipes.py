"""A recipe says which type each part of a model gets."""

import glob
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import tomli_w

from fewbits.errors import InputError, InputTypeError, UserError
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import Accumulator, as_accumulator, as_compute
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import (
    Format,
    as_storage_format,
    is_unsigned,
    unsigned_error,
)
from fewbits.numeric.names import as_dtype, did_you_mean
from fewbits.numeric.patterns import Patterns, require_few_wildcards
from fewbits.utils import limits
from fewbits.utils.files import read_text, staged

_T = TypeVar("_T")
_ACTIVATIONS = dtypes.float32, dtypes.bfloat16, dtypes.float16


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Recipe:
    """The types of a model's tensors, by role.

    Args:
        weights: The storage format of the weights. None leaves them as they are.
        embeddings: The storage format of the embeddings. None leaves them as they are.
        compute: What a product's operands are rounded to. "auto" is the fastest that suits each
            weight and the device.
        accumulate: How products are summed: in a dtype, or as an "a100" or an "h100" does.
        activations: The dtype between layers. The default is float32 on a CPU and bfloat16 on a
            GPU.
        kv_cache: The format of cached keys and values. "auto" is the fastest that adds little to
            the weights' loss. None keeps the activations' dtype.
        overrides: Formats by module name, with `*` and `?` as wildcards. The last match wins.
    """

    weights: Format | None
    embeddings: Format | None
    compute: Format | Literal["auto"] | None
    accumulate: Accumulator
    activations: DType | None
    kv_cache: Format | Literal["auto"] | None
    overrides: Mapping[str, Format | None]

    def __init__(
        self,
        weights: object = "int4:g32",
        embeddings: object = "int8:g32",
        compute: object = "auto",
        accumulate: object = None,
        activations: object = None,
        kv_cache: object = "auto",
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(overrides, Mapping | None):
            raise InputTypeError(
                "overrides maps module names to formats, as in {'*.down_proj': 'int8'}"
            )
        limits.require_at_most(len(overrides or ()), limits.OVERRIDES, "overrides")
        require_few_wildcards(overrides or ())
        self.__dict__.update(
            weights=read_setting("weights", _parse_storage, weights),
            embeddings=read_setting("embeddings", _parse_storage, embeddings),
            compute=read_setting("compute", _parse_compute, compute),
            accumulate=read_setting("accumulate", as_accumulator, accumulate),
            activations=read_setting("activations", _parse_activations, activations),
            kv_cache=read_setting("kv_cache", _parse_cache, kv_cache),
            overrides={
                pattern: read_setting(f"override {pattern!r}", _parse_storage, format)
                for pattern, format in (overrides or {}).items()
            },
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the arguments that make this recipe, as strings."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        overrides = {
            pattern: _text(format) for pattern, format in settings.pop("overrides").items()
        }
        return {name: _text(value) for name, value in settings.items()} | {"overrides": overrides}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML file whose keys are this class's arguments."""
        return cls(**read_settings(path))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the TOML file that `load` reads."""
        with staged(Path(path), overwrite) as temporary:
            temporary.write_text(tomli_w.dumps(self.to_dict()), encoding="utf-8")

    def _identity(self) -> tuple[object, ...]:
        """Returns what equality compares. Overrides keep their order, as the last match wins."""
        *settings, overrides = (getattr(self, field.name) for field in fields(self))
        return *settings, *overrides.items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._identity() == other._identity()

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle is saved data, and so must not hold the private index of the patterns.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        defaults = Recipe().to_dict()
        shown = (f"{k}={v!r}" for k, v in self.to_dict().items() if v != defaults[k])
        return f"fewbits.Recipe({', '.join(shown)})"


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the settings in a recipe file, after checking that they make a valid recipe."""
    text = read_text(Path(path), limits.RECIPE_CHARACTERS)
    try:
        if not (table := _parse_toml(text)):
            raise InputError('it sets nothing; start with a line such as weights = "iq4"')
        settings = {key.lower(): value for key, value in table.items()}
        if len(settings) < len(table):
            raise InputError("a key is given twice, in different letter case")
        known = [field.name for field in fields(Recipe)]
        for key in settings.keys() - known:
            hint = did_you_mean(key, known) or f"; the keys are {', '.join(known)}"
            raise InputError(f"unknown key {key!r}{hint}")
        Recipe(**settings)
    except (UserError, RecursionError) as error:
        raise InputError(f"recipe {path}: {error}") from None
    return settings


def _parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. An error quotes its line in ASCII, to show causes such as a no-break space."""
    try:
        return tomllib.loads(text)
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise InputError(f"it is not TOML: {error}: {line[:80]!a}") from None


def as_recipe(recipe: object) -> Recipe:
    """Returns a recipe as it is, and turns a format into the recipe with those weights."""
    return recipe if isinstance(recipe, Recipe) else Recipe(weights=recipe)


def format_for(recipe: Recipe, modules: Iterable[str], is_embedding: bool) -> Format | None:
    """Returns the format that the recipe gives a weight shared by the modules of these names."""
    if (pattern := _patterns_of(recipe).last_match(modules)) is not None:
        return recipe.overrides[pattern]
    return recipe.embeddings if is_embedding else recipe.weights


def has_override(recipe: Recipe, modules: Iterable[str]) -> bool:
    return _patterns_of(recipe).last_match(modules) is not None


def dead_overrides(recipe: Recipe, modules: Iterable[str]) -> list[str]:
    """Returns the patterns of the overrides that match none of these module names."""
    return _patterns_of(recipe).unmatched(modules)


def _patterns_of(recipe: Recipe) -> Patterns:
    if "_patterns" not in vars(recipe):
        vars(recipe)["_patterns"] = Patterns(recipe.overrides)
    patterns: Patterns = vars(recipe)["_patterns"]
    return patterns


def summarize(base: Recipe, formats: list[tuple[str, str, Format | None]]) -> Recipe:
    """Returns `base`, changed to give each (module name, role, format) its format.

    The commonest format of each role becomes that role's default, and the others become overrides.
    """
    defaults = {"weights": base.weights, "embeddings": base.embeddings}
    for role in defaults:
        counts = Counter(format for _, its_role, format in formats if its_role == role)
        defaults[role] = counts.most_common(1)[0][0] if counts else defaults[role]
    others = {glob.escape(name): each for name, role, each in formats if each != defaults[role]}
    return replace(base, **defaults, overrides=others | dict(base.overrides))  # type: ignore[arg-type]


def _is_word(value: object, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _text(value: object) -> str:
    return "none" if value is None else str(value)  # TOML has no null.


def read_setting(setting: str, parse: Callable[[object], _T], value: object) -> _T | None:
    """Returns `parse(value)`, or None for None or "none". An error names the setting."""
    try:
        return None if value is None or _is_word(value, "none") else parse(value)
    except UserError as error:
        raise type(error)(f"{setting}: {error}") from None


def _parse_compute(value: object) -> Format | str | None:
    return "auto" if _is_word(value, "auto") else as_compute(value)


def _parse_cache(value: object) -> Format | str:
    return "auto" if _is_word(value, "auto") else as_cache_format(value)


def _parse_storage(value: object, allows_zero_point: bool = True) -> Format:
    """Parses a format, and raises if it cannot store a model's values."""
    if isinstance(value, Mapping):
        raise InputTypeError(
            'expected a format; in TOML, quote a name that has dots: "*.down_proj"'
        )
    format = as_storage_format(value)
    if not format.is_scaled and (not format.dtype.is_floating_point or format.dtype.bits > 32):
        raise InputError(f"{format} cannot hold a model's values; try int8:g32 or bf16")
    if is_unsigned(format):
        raise unsigned_error(format, allows_zero_point)
    return format


def has_trellis(recipe: Recipe) -> bool:
    formats = recipe.weights, recipe.embeddings, *recipe.overrides.values()
    return any(format and format.has_trellis for format in formats)


def as_cache_format(value: object) -> Format:
    """Parses a format, and raises if a KV cache cannot be stored in it."""
    format = _parse_storage(value, allows_zero_point=False)
    if format.has_trellis:
        raise InputError(f"{format} is too slow to write for a cache; try int4:g32")
    if format.is_scaled and format.block[0] != 1:
        raise InputError(
            f"each token of a cache has its own scales, so {format} will not do; try int8:g32"
        )
    if format.is_scaled and format.dtype.bits > 8:
        raise InputError(f"a cache of over 8 bits has no scales, unlike {format}; try bf16")
    if format.asymmetric or format.offset or (format.scale_dtype and format.scale_dtype.bits < 16):
        raise InputError(
            f"a cache has wide scales and no zero points, unlike {format}; try int4:g32"
        )
    return format


def _parse_activations(value: object) -> DType:
    dtype = as_dtype(value)
    if dtype not in _ACTIVATIONS:
        raise InputError(
            f"layers pass on float32, bfloat16 or float16, not {dtype}; "
            "to multiply in a narrower type, set compute"
        )
    return dtype
