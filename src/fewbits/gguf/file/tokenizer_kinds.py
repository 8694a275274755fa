"""GGUF's kinds of tokenizer, each with a function that writes it and one that builds it again."""

import base64
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from fewbits.errors import InputError
from fewbits.gguf.file import pre_tokenizers as splitters

Keys = dict[str, Any]  # by what follows "tokenizer.ggml."
_SPACE, _CONTINUES = "▁", "##"
_UNNORMALIZED = "E\u0301 ﬁ  a\tB"


class Kind(NamedTuple):
    # It takes the tokenizer, its JSON and the keys so far, and returns more keys.
    write: Callable[[Any, dict[str, Any], Keys], Keys]
    build: Callable[[Keys, str | None], Tokenizer]  # takes the keys and the unknown token
    # llama.cpp's defaults.
    adds: tuple[str, ...] = ()
    ids: dict[str, int] = {}  # noqa: RUF012


def _steps(spec: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the normalizers and pre-tokenizers in a tokenizer's JSON."""
    for step in spec.get("normalizer"), spec.get("pre_tokenizer"):
        if step:
            yield from step.get("normalizers") or step.get("pretokenizers") or [step]


def _vocabulary(keys: Keys) -> dict[str, int]:
    return {token: index for index, token in enumerate(keys["tokens"])}


def _scores(keys: Keys) -> list[float]:
    if len(keys.get("scores", ())) != len(keys["tokens"]):
        raise InputError("its tokenizer does not have a score for each token")
    return [*map(float, keys["scores"])]


def _written_merges(spec: dict[str, Any]) -> list[str]:
    # llama.cpp wants the key, and the gguf package copies no empty list; no text holds this pair.
    return [*map(" ".join, spec["model"]["merges"])] or ["\ue000 \ue000"]


def _merges(keys: Keys, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in keys.get("merges", ()))
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _write_byte_level(tokenizer: Any, spec: dict[str, Any], keys: Keys) -> Keys:
    core = tokenizer.backend_tokenizer
    name = splitters.name_of(core.pre_tokenizer, spec["model"]["ignore_merges"])
    more = {"pre": name, "merges": _written_merges(spec)}
    normal = core.normalizer.normalize_str(_UNNORMALIZED) if core.normalizer else _UNNORMALIZED
    if normal == unicodedata.normalize("NFC", _UNNORMALIZED):
        return more | {"normalizer.nfc": True}
    if normal != _UNNORMALIZED:
        raise InputError(
            "llama.cpp would not normalize text as this tokenizer does, since it has no normalizer "
            "for byte-level BPE; choose another kind of file"
        )
    return more


def _byte_level(keys: Keys, unknown: str | None) -> Tokenizer:
    name, vocabulary = splitters.known_name(keys.get("pre")), _vocabulary(keys)
    is_whole = name in splitters.IGNORE_MERGES
    core = Tokenizer(models.BPE(vocabulary, _merges(keys, vocabulary), ignore_merges=is_whole))
    core.pre_tokenizer, core.decoder = splitters.build(name), decoders.ByteLevel()
    if keys.get("normalizer.nfc"):
        core.normalizer = normalizers.NFC()
    return core


def _has_prefix(tokenizer: Any) -> bool:
    return bool(tokenizer.tokenize("a")[0].startswith(_SPACE))


def _write_sentencepiece(tokenizer: Any, spec: dict[str, Any], keys: Keys) -> Keys:
    # SentencePiece joins the pair that makes the best token, where BPE goes by the pair's rank.
    merges = spec["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
    scores = [-float(ranks.get(token, len(merges))) for token in keys["tokens"]]
    return {"scores": scores, "add_space_prefix": _has_prefix(tokenizer)}


def _with_bytes(keys: Keys, merges: Any, unknown: str | None, has_prefix: bool) -> Tokenizer:
    model = models.BPE(
        _vocabulary(keys), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    core, scheme = Tokenizer(model), "first" if has_prefix else "never"
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(has_prefix), 0)])
    return core


def _sentencepiece(keys: Keys, unknown: str | None) -> Tokenizer:
    scores = dict(zip(keys["tokens"], _scores(keys), strict=True))
    merges = generate_merges(_vocabulary(keys), scores)
    return _with_bytes(keys, merges, unknown, keys.get("add_space_prefix", True))


def _write_gemma4(tokenizer: Any, spec: dict[str, Any], keys: Keys) -> Keys:
    return _write_sentencepiece(tokenizer, spec, keys) | {"merges": _written_merges(spec)}


def _gemma4(keys: Keys, unknown: str | None) -> Tokenizer:
    return _with_bytes(keys, _merges(keys, _vocabulary(keys)), unknown, has_prefix=False)


def _write_wordpiece(tokenizer: Any, spec: dict[str, Any], keys: Keys) -> Keys:
    steps = {step["type"]: step for step in _steps(spec)}
    is_berts = steps.keys() == {"BertNormalizer", "BertPreTokenizer"}
    if not is_berts or spec["model"]["continuing_subword_prefix"] != _CONTINUES:
        raise InputError("llama.cpp runs WordPiece only as BERT normalizes and splits text")
    if not (keys["add_bos_token"] and keys["add_eos_token"]):
        raise InputError("llama.cpp puts a token before and after any text of a WordPiece model")

    def marked(token: str, role: int) -> str:
        """llama.cpp marks the start of a word, where WordPiece marks the pieces that follow."""
        if role != TokenType.NORMAL:
            return token
        return token[2:] if token.startswith(_CONTINUES) and token[2:] else _SPACE + token

    lowers, strips = (steps["BertNormalizer"][key] for key in ("lowercase", "strip_accents"))
    return {
        "tokens": [*map(marked, keys["tokens"], keys["token_type"])],
        "seperator_token_id": keys["eos_token_id"],  # llama.cpp's spelling
        "normalizer.lowercase": lowers,
        "normalizer.strip_accents": lowers if strips is None else strips,
    }


def wordpiece_tokens(keys: Keys) -> list[str]:
    """Undoes llama.cpp's marks on a WordPiece vocabulary."""

    def unmarked(token: str, role: int) -> str:
        if role != TokenType.NORMAL or (token[:1], token[-1:]) == ("[", "]"):
            return token
        return token[1:] if token.startswith(_SPACE) and token[1:] else _CONTINUES + token

    return [*map(unmarked, keys["tokens"], keys["token_type"])]


def _wordpiece(keys: Keys, unknown: str | None) -> Tokenizer:
    if unknown is None:
        raise InputError("its WordPiece tokenizer has no unknown token")
    core = Tokenizer(models.WordPiece(_vocabulary(keys), unk_token=unknown))
    core.normalizer = normalizers.BertNormalizer(
        strip_accents=keys.get("normalizer.strip_accents"),
        lowercase=keys.get("normalizer.lowercase", True),
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return core


def _write_unigram(tokenizer: Any, spec: dict[str, Any], keys: Keys) -> Keys:
    steps = {step["type"]: step for step in _steps(spec)}
    known = {"Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace"}
    others = [*sorted(steps.keys() - known), *["byte fallback"] * spec["model"]["byte_fallback"]]
    if others or "Metaspace" not in steps:
        what = ", ".join(others) or "no Metaspace"
        raise InputError(f"llama.cpp cannot run a Unigram tokenizer with {what}")
    scores = dict(spec["model"]["vocab"])
    lowest = min(scores.values())
    more = {
        "scores": [float(scores.get(token, lowest)) for token in keys["tokens"]],
        "add_space_prefix": _has_prefix(tokenizer),
        "remove_extra_whitespaces": tokenizer.tokenize("a   b") == tokenizer.tokenize("a b"),
    }
    if table := steps.get("Precompiled", {}).get("precompiled_charsmap"):
        more["precompiled_charsmap"] = base64.b64decode(table)
    return more


def _unigram(keys: Keys, unknown: str | None) -> Tokenizer:
    if unknown is None:
        raise InputError("its Unigram tokenizer has no unknown token")
    scored = [*zip(keys["tokens"], _scores(keys), strict=True)]
    core, steps = Tokenizer(models.Unigram(scored, keys["tokens"].index(unknown))), []
    if table := keys.get("precompiled_charsmap"):
        try:
            steps.append(normalizers.Precompiled(bytes(byte & 255 for byte in table)))
        except Exception:  # The tokenizers library raises the base class itself.
            raise InputError("its tokenizer's precompiled_charsmap is damaged") from None
    if keys.get("remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex("^ +| +$| +(?= )"), "")]  # type: ignore[list-item]
    scheme = "always" if keys.get("add_space_prefix") else "never"
    core.normalizer = normalizers.Sequence(steps)
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return core


KINDS = {
    "gpt2": Kind(_write_byte_level, _byte_level),
    "llama": Kind(_write_sentencepiece, _sentencepiece, ("bos",)),
    "gemma4": Kind(_write_gemma4, _gemma4, ("bos",)),
    "bert": Kind(
        _write_wordpiece, _wordpiece, ("bos", "eos"), {"bos": 101, "seperator": 102, "unknown": 100}
    ),
    "t5": Kind(_write_unigram, _unigram, ("eos",), {"eos": 1, "unknown": 2}),
}
