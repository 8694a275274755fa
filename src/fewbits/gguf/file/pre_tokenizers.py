"""The ways in which byte-level BPE splits text into words, under llama.cpp's names for them."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

from fewbits.errors import InputError

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _CONTRACTION, _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _any_of(*patterns: str) -> str:
    return "|".join([*patterns, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# DeepSeek's first tokenizer lists the letters that have a case, and leaves out these.
_LISTED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]"
)
# Each has the patterns that split the text in turn.
_PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [_DIGIT, _GPT2],
    "llama-bpe": [_any_of(*_WORDS, _DIGITS, _SIGNS)],
    "smaug-bpe": [_any_of(*_WORDS, _DIGITS, _SIGNS)],
    "glm4": [_any_of(*_WORDS, _DIGITS, _SIGNS)],
    "qwen2": [_any_of(*_WORDS, _DIGIT, _SIGNS)],
    "qwen35": [
        _any_of(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
    ],
    "tekken": [_any_of(*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES)],
    "gpt-4o": [
        _any_of(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGITS, _SIGNS_AND_SLASHES)
    ],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?{_LISTED_LETTERS}+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        _DIGIT,
    ],
    "deepseek-v3": [
        _DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        _any_of(
            r"[!-/:-@\[-`{-~][A-Za-z]+",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
        ),
    ],
}
# llama.cpp has a name for each model's tokenizer, though many split alike.
_ALIASES = {
    "gpt-2": ("olmo", "mpt", "phi-2", "roberta-bpe", "modern-bert"),
    "smollm": ("refact", "starcoder", "command-r"),
    "llama-bpe": ("llama3", "llama-v3", "lfm2", "falcon3"),
    "smaug-bpe": ("dbrx",),
    "qwen2": ("deepseek-r1-qwen", "stablelm2"),
    "tekken": ("pixtral",),
    "gpt-4o": ("llama4",),
}
START_WITH_BOS = "llama-bpe", "tekken"  # unless the file says otherwise
# These take a word that is in the vocabulary whole, before trying any merges.
IGNORE_MERGES = *START_WITH_BOS, "glm4"
# Any two of the patterns that differ split this text differently.
_PROBE = (
    "It's I'M 12345 a1 (camelCase) $x.y/z;\n/\n\n  two  3.14\t中文。e\u0301 ?!\r\n HTTPServer  "
)


def known_name(name: str | None) -> str:
    """Returns the name in the table for one of llama.cpp's, or raises if there is none."""
    for known in _PATTERNS:
        if name == known or name in _ALIASES.get(known, ()):
            return known
    raise InputError(
        f"its tokenizer splits text as {name or 'it does not say'}; "
        f"fewbits knows {', '.join(_PATTERNS)}"
    )


def build(name: str) -> Any:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[name]]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, last])


def name_of(pre_tokenizer: Any, ignores_merges: bool) -> str:
    """Returns llama.cpp's name for the pre-tokenizer that splits a probe text in the same way."""

    def pieces(each: Any) -> list[str]:
        return [piece for piece, _ in each.pre_tokenize_str(_PROBE)]

    found = [x for x in _PATTERNS if pre_tokenizer and pieces(build(x)) == pieces(pre_tokenizer)]
    if not found:
        raise InputError(
            f"this tokenizer splits text in none of the ways that fewbits can name to llama.cpp "
            f"({', '.join(_PATTERNS)}); pass a GGUF file of the model with --like"
        )
    return min(found, key=lambda name: (name in IGNORE_MERGES) != ignores_merges)
