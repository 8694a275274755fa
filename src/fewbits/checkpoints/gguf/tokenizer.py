"""Reads and writes GGUF's two kinds of tokenizer, byte-level BPE and SentencePiece."""

import json
import re
from typing import Any

import gguf
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from fewbits.errors import InputError
from fewbits.utils.schemas import require_schema

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SCHEMA = (
    {"model": str, "pre": str, "tokens": [str], "merges": [str], "scores": list}
    | {"token_type": [int], _TEMPLATE: str, f"{_TEMPLATE}s": [str]}
    | {f"{name}_token_id": int for name in _SPECIAL.values()}
)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# These are the pre-tokenizers' patterns under llama.cpp's names. None stands for GPT-2's.
_PATTERNS = {
    "gpt-2": None,
    "smollm": None,
    "llama-bpe": _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "smaug-bpe": _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "qwen2": _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "tekken": rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _SPACES,
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
# These tokenizers take a word that is in the vocabulary whole, before trying any merges.
_IGNORE_MERGES = "llama-bpe", "tekken"
# Any two of the patterns that differ split this text differently.
_PROBE = (
    "It's I'M 12345 a1 (camelCase) $x.y/z;\n/\n\n  two  3.14\t中文。e\u0301 ?!\r\n HTTPServer  "
)


def _pre_tokenizer(name: str) -> Any:
    """Builds the pre-tokenizer that llama.cpp knows by this name."""
    pattern = _PATTERNS[name]
    first: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    if name == "smollm":
        first.append(pre_tokenizers.Digits(individual_digits=True))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    return pre_tokenizers.Sequence([*first, last])


def _pre_tokenizer_name(pre_tokenizer: Any, ignores_merges: bool) -> str:
    """Returns llama.cpp's name for the pre-tokenizer that splits a probe text in the same way."""

    def pieces(each: Any) -> list[str]:
        return [piece for piece, _ in each.pre_tokenize_str(_PROBE)]

    found = [
        name
        for name in _PATTERNS
        if pre_tokenizer and pieces(_pre_tokenizer(name)) == pieces(pre_tokenizer)
    ]
    if not found:
        raise InputError(
            f"this tokenizer splits text in none of the ways that fewbits can name to llama.cpp "
            f"({', '.join(_PATTERNS)})"
        )
    return min(found, key=lambda name: (name in _IGNORE_MERGES) != ignores_merges)


def write(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    """Adds a tokenizer to a GGUF file, and raises if llama.cpp would tokenize differently."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    spec: Any = json.loads(core.to_str())["model"] if core else {"type": type(tokenizer).__name__}
    if core is None or spec["type"] != "BPE":
        raise InputError(f"fewbits writes BPE tokenizers to GGUF, not {spec['type']}")
    tokens, types = _vocabulary(tokenizer, size, spec["byte_fallback"])
    if spec["byte_fallback"]:
        # SentencePiece joins the pair that makes the best token, where BPE goes by the pair's rank.
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(spec["merges"])])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(spec["merges"]))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(core.pre_tokenizer, spec["ignore_merges"]))
        # llama.cpp wants the key, and gguf writes no empty list; no text holds this pair.
        writer.add_token_merges([*map(" ".join, spec["merges"])] or ["\ue000 \ue000"])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for ours, theirs in _SPECIAL.items():
        if (index := getattr(tokenizer, f"{ours}_token_id")) is not None and index < len(tokens):
            writer.add_uint32(f"{_KEY}{theirs}_token_id", index)
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    writer.add_add_bos_token(whole[: len(bare)] != bare)
    writer.add_add_eos_token(whole[-len(bare) :] != bare)
    if template := tokenizer.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def _vocabulary(tokenizer: Any, size: int, has_bytes: bool) -> tuple[list[str], list[int]]:
    """Returns a token and its type for each of `size` embeddings, padding where there is none."""
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    for token, index in tokenizer.get_vocab().items():
        # An added token without an embedding, such as a pad token, never reaches the model.
        if index >= size and index in added:
            continue
        if index >= size:
            raise InputError(f"the tokenizer has more tokens than the model's {size}")
        tokens[index], types[index] = token, TokenType.NORMAL
        if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif index in added and not added[index].special:
            types[index] = TokenType.USER_DEFINED
        elif index in added:
            is_unknown = has_bytes and index == unknown
            types[index] = TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
    return tokens, [*map(int, types)]


def read(values: dict[str, Any]) -> Any:
    """Builds the tokenizer that a GGUF file's metadata describes. Returns None without one."""
    settings = {key.removeprefix(_KEY): value for key, value in values.items()}
    require_schema(settings, _SCHEMA, "")
    kind, tokens = settings.get("model"), settings.get("tokens")
    if not tokens:
        return None
    if kind not in ("gpt2", "llama"):
        raise InputError(f"its tokenizer is of the kind {kind}; fewbits reads gpt2 and llama")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    special = {
        f"{ours}_token": tokens[index]
        for ours, theirs in _SPECIAL.items()
        if 0 <= (index := settings.get(f"{theirs}_token_id", len(tokens))) < len(tokens)
    }
    name = _ALIASES.get(settings.get("pre", ""), settings.get("pre"))
    if kind == "gpt2":
        core = _byte_level(vocabulary, settings.get("merges", []), name)
    else:
        core = _sentencepiece(vocabulary, settings, special.get("unk_token"))
    whole = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    roles = settings.get("token_type", ())
    core.add_tokens([
        AddedToken(token, special=role != TokenType.USER_DEFINED, normalized=False)
        for token, role in zip(tokens, roles, strict=False) if role in whole
    ])  # fmt: skip
    usual = {"bos": kind == "llama" or name in _IGNORE_MERGES, "eos": False}
    ends = {
        end: special[f"{end}_token"]
        for end, adds in usual.items()
        if settings.get(f"add_{end}_token", adds) and f"{end}_token" in special
    }
    if ends:
        core.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece in ends or piece == "$A"],
            special_tokens=[
                {"id": end, "ids": [vocabulary[token]], "tokens": [token]}
                for end, token in ends.items()
            ],
        )
    template = values.get(_TEMPLATE)
    if named := {key: values.get(f"{_TEMPLATE}.{key}") for key in values.get(f"{_TEMPLATE}s", ())}:
        template = {key: text for key, text in ({"default": template} | named).items() if text}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special
    )


def _byte_level(vocabulary: dict[str, int], merges: list[str], name: str | None) -> Tokenizer:
    if name is None or name not in _PATTERNS:
        raise InputError(
            f"its tokenizer splits text as {name or 'it does not say'}; "
            f"fewbits knows {', '.join(_PATTERNS)}"
        )
    pairs = (merge.partition(" ")[::2] for merge in merges)
    usable = [(a, b) for a, b in pairs if all(each in vocabulary for each in (a, b, a + b))]
    core = Tokenizer(models.BPE(vocabulary, usable, ignore_merges=name in _IGNORE_MERGES))
    core.pre_tokenizer, core.decoder = _pre_tokenizer(name), decoders.ByteLevel()
    return core


def _sentencepiece(
    vocabulary: dict[str, int], settings: dict[str, Any], unknown: str | None
) -> Tokenizer:
    if len(settings.get("scores", ())) != len(settings["tokens"]):
        raise InputError("its tokenizer does not have a score for each token")
    merges = generate_merges(
        vocabulary, dict(zip(settings["tokens"], settings["scores"], strict=True))
    )
    core = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    has_prefix = bool(settings.get("add_space_prefix", True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if has_prefix else "never", split=False
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(has_prefix), 0)])
    return core
