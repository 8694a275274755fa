"""The settings of a config that GGUF's metadata holds, each of which is both written and read."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fewbits.contents.listing import Finite, positive
from fewbits.errors import InputError
from fewbits.execution.batches import longest_context
from fewbits.gguf.file.reader import GgufFile
from fewbits.utils.schemas import checked

Values = dict[str, Any]
REQUIRED: Any = object()
# llama.cpp has the tanh form of GELU alone, which is within 0.0005 of the exact one.
TANH_GELUS = "gelu_pytorch_tanh", "gelu_new", "gelu_fast"


class Metadata:
    """A file's metadata, by keys without the architecture's name. It checks each value read."""

    def __init__(self, file: GgufFile) -> None:
        self.architecture, self.shapes, self.fetch = file.architecture, file.shapes, file.fetch
        self.has_projector = file.projector is not None
        prefix = f"{self.architecture}."
        self.unread = {key.removeprefix(prefix): value for key, value in file.values.items()}
        self._values = dict(self.unread)

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Returns a value of this type. An integer is positive unless its default is 0."""
        self.unread.pop(key, None)
        if key not in self._values:
            if default is REQUIRED:
                raise InputError(f"its metadata lacks {self.architecture}.{key}")
            return default
        checked(value := self._values[key], Finite if kind is float else kind, key)
        if kind is int and (value or default != 0):
            positive(value, f"{self.architecture}.{key}")
        return value

    def for_each_layer(self, key: str, kind: Any, layers: int, default: Any = REQUIRED) -> Any:
        """Returns a list, whether the file has a value for each layer or one for all."""
        value = self.get(key, kind | list[kind], default)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) < layers:
            raise InputError(f"its {key} has {len(values)} values for {layers} layers")
        return values[:layers]


class Setting:
    """Translates some of a config's fields."""

    def write(self, config: Any) -> Values:
        """Returns keys and their values, or raises if llama.cpp cannot follow the config.

        A NumPy array is a tensor of that name, and None is left out.
        """
        return {}

    def read(self, file: Metadata, fields: Values) -> Values:
        """Returns the config's fields, given those that earlier settings have read."""
        return {}


@dataclass(frozen=True)
class Key(Setting):
    """One key that holds one field."""

    key: str
    field: str | None  # None if the key only follows from other fields
    kind: type = int
    default: Any = REQUIRED  # the value that llama.cpp assumes
    get: Callable[[Any], Any] | None = None  # computes the value, if the field may not hold it

    def write(self, config: Any) -> Values:
        value = self.get(config) if self.get else getattr(config, str(self.field))
        if value is None and self.default not in (None, 0):
            raise InputError(f"llama.cpp cannot run {config.model_type} without {self.field}")
        return {self.key: None if value is None else self.kind(value)}

    def read(self, file: Metadata, fields: Values) -> Values:
        if self.field is None:
            return {}
        value = file.get(self.key, self.kind, self.default)
        # The shortest decimal that gives this float32 is what the config most likely had.
        return {self.field: float(f"{value:.8g}") if isinstance(value, float) else value}


class Fixed(Setting):
    """A field that has no key, since llama.cpp assumes its value.

    Reading gives it the first of `values`. Each may be a function of the config.
    """

    def __init__(self, field: str, *values: Any) -> None:
        self._field, self._values = field, values

    def _allowed(self, config: Any) -> list[Any]:
        return [value(config) if callable(value) else value for value in self._values]

    def write(self, config: Any) -> Values:
        allowed = self._allowed(config)
        if (value := getattr(config, self._field, allowed[0])) not in allowed:
            raise InputError(
                f"llama.cpp runs {config.model_type} only with {self._field}={allowed[0]!r:.60}, "
                f"and this model has {value!r:.60}; choose another kind of file"
            )
        return {}

    def read(self, file: Metadata, fields: Values) -> Values:
        return {self._field: self._allowed(SimpleNamespace(**fields))[0]}


@dataclass(frozen=True)
class Derived(Setting):
    """A field that no key holds, but that follows from the file."""

    field: str
    get: Callable[[Metadata, Any], Any]

    def read(self, file: Metadata, fields: Values) -> Values:
        return {self.field: self.get(file, SimpleNamespace(**fields))}


def present(field: str, endings: tuple[str, ...]) -> Setting:
    """A flag that is true if the file has a tensor whose name has one of these endings."""
    return Derived(field, lambda file, _: any(name.endswith(endings) for name in file.shapes))


def head_size(config: Any) -> int:
    usual: int = config.hidden_size // config.num_attention_heads
    return getattr(config, "head_dim", None) or usual


@dataclass(frozen=True)
class Heads(Setting):
    """The size of the attention heads, and how many of them have keys and values."""

    fill_width: bool = False  # whether llama.cpp needs them to add up to the hidden size
    # In a hybrid, the type of the layers that the file marks as having no such heads.
    headless: str | None = None

    def write(self, config: Any) -> Values:
        size, heads = head_size(config), config.num_attention_heads
        if self.fill_width and size * heads != config.hidden_size:
            Fixed("head_dim", config.hidden_size / heads).write(config)
        is_grouped = hasattr(type(config), "num_key_value_heads")
        count: Any = config.num_key_value_heads if is_grouped else heads
        if self.headless:
            if "full_attention" not in config.layer_types:  # A file could not say how many.
                raise InputError(f"fewbits writes no {config.model_type} without attention to GGUF")
            count = [count * (kind == "full_attention") for kind in config.layer_types]
        sizes = dict.fromkeys(("attention.key_length", "attention.value_length"), size)
        return sizes | {"attention.head_count_kv": count}

    def read(self, file: Metadata, fields: Values) -> Values:
        width, heads = fields["hidden_size"], fields["num_attention_heads"]
        size = file.get("attention.key_length", int, width // heads)
        if not 0 < size <= width * 16:
            raise InputError(f"its heads cannot have the size {size}")
        if file.get("attention.value_length", int, size) != size:
            raise InputError(f"its attention.value_length is not that of its keys, {size}")
        key = "attention.head_count_kv"
        counts = file.for_each_layer(key, int, fields["num_hidden_layers"], heads)
        count = positive(max(counts), key)
        if heads % count or {*counts} - {count, 0 if self.headless else count}:
            raise InputError(f"its {key} does not suit {heads} heads in every layer")
        kinds = ["full_attention" if each else self.headless for each in counts]
        more = {"layer_types": kinds} if self.headless else {}
        return {"head_dim": size, "num_key_value_heads": count} | more


@dataclass(frozen=True)
class Window(Setting):
    """A sliding window, and the layers that have it."""

    period: int | None  # Unless the file lists them, all but the last of so many layers slide.
    default: Any = REQUIRED
    sides: int = 1  # A config gives the length of one side, and a file that of all.
    field: str = "sliding_window"  # the one that takes the file's length
    starts_full: bool = False  # whether it is the first of each period that does not slide

    def _slides(self, period: float, layers: int) -> list[bool]:
        if self.starts_full:
            return [period == math.inf or index % period != 0 for index in range(layers)]
        return all_but_last(period, layers)

    def write(self, config: Any) -> Values:
        size = config.sliding_window or longest_context(config) or 0
        slides = [kind == "sliding_attention" for kind in config.layer_types]
        is_usual = self.period and slides == self._slides(self.period, len(slides))
        return {
            "attention.sliding_window": self.sides * size,
            "attention.sliding_window_pattern": None if is_usual else slides,
        }

    def read(self, file: Metadata, fields: Values) -> Values:
        key, layers = "attention.sliding_window_pattern", fields["num_hidden_layers"]
        size = file.get("attention.sliding_window", int, self.default)
        pattern = file.get(key, int | list[bool | int], self.period or REQUIRED)
        if isinstance(pattern, list):
            slides = file.for_each_layer(key, bool | int, layers)
        else:
            slides = self._slides(pattern or math.inf, layers)
        kinds = ["sliding_attention" if size and each else "full_attention" for each in slides]
        return {self.field: size or fields["max_position_embeddings"], "layer_types": kinds}


def all_but_last(period: float, layers: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(layers)]


class NoWindow(Setting):
    """Shortens the context to any sliding window, where llama.cpp would ignore that."""

    def write(self, config: Any) -> Values:
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None)
        # Some configs carry the field although their models never read it.
        slides = "sliding_attention" in kinds if kinds else hasattr(type(config), "sliding_window")
        if not (slides and window and window < (longest_context(config) or math.inf)):
            return {}
        warnings.warn(
            f"llama.cpp has no sliding window for {config.model_type}, "
            f"so the file's context is {window} tokens",
            stacklevel=1,
        )
        return {"context_length": window}
