"""Reads and writes the tokenizer in a GGUF file's metadata."""

import json
import re
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, processors

from fewbits.contents.listing import Finite
from fewbits.errors import InputError
from fewbits.gguf.file.ends import named_ends
from fewbits.gguf.file.pre_tokenizers import START_WITH_BOS, known_name
from fewbits.gguf.file.tokenizer_kinds import KINDS, Keys, wordpiece_tokens
from fewbits.utils.schemas import check_keys

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL = {
    "bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator",
    "mask": "mask",
}  # fmt: skip
_FLAGS = "add_space_prefix", "normalizer.lowercase", "normalizer.strip_accents"
_SCHEMA = (
    {"model": str, "pre": str, "tokens": list[str], "merges": list[str], _TEMPLATE: str}
    | {"scores": list[Finite], "token_type": list[int], "precompiled_charsmap": list[int]}
    | {f"{name}_token_id": int for name in _SPECIAL.values()}
    | dict.fromkeys(_FLAGS, bool)
)
# In a file named for Phi-3, llama.cpp drops the white space after every added token but these.
_PHI3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"
# In a file named for ModernBERT, it drops the white space before this one.
_MODERN_BERT, _MASK = "modern-bert", "[MASK]"
# llama.cpp prints no control token, and its chat parser must read these special ones of Gemma 4.
_PRINTED = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
)  # fmt: skip
# llama.cpp's converter takes such an added token for special, except in these architectures.
_LOOKS_SPECIAL = re.compile(r"<(pad|mask|2mass|\|.*\||\uff5c.*\uff5c|unused.*)>|\[@BOS@\]")
_AS_MARKED = "gemma4", "phi3", "t5"


def write(tokenizer: Any, architecture: str, size: int, lowers: bool) -> dict[str, Any]:
    """Returns a tokenizer's metadata, or raises if llama.cpp would tokenize differently.

    lowers: Whether a text is to be put in lower case, whatever the tokenizer does.
    """
    core = getattr(tokenizer, "backend_tokenizer", None)
    spec: Any = json.loads(core.to_str()) if core else {"model": {"type": type(tokenizer).__name__}}
    kind = {"BPE": "gpt2", "WordPiece": "bert", "Unigram": "t5"}.get(spec["model"]["type"])
    if kind is None:
        raise InputError(
            "fewbits writes BPE, WordPiece and Unigram tokenizers to GGUF, "
            f"not {spec['model']['type']}"
        )
    if kind == "gpt2" and spec["model"]["byte_fallback"]:
        kind = "gemma4" if architecture == "gemma4" else "llama"
    keys = {"model": kind} | _vocabulary(tokenizer, size, kind, architecture)
    keys |= _special_ids(tokenizer, size)
    more = KINDS[kind].write(tokenizer, spec, keys)
    if lowers and kind != "bert":
        raise InputError(
            "llama.cpp applies do_lower_case only with WordPiece; choose another kind of file"
        )
    more |= {"normalizer.lowercase": True} if lowers else {}
    values = {_KEY + key: value for key, value in (keys | more).items()}
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    if any(x.rstrip for x in added.values()) and {"</s>", *_PHI3_UNSTRIPPED} <= {*keys["tokens"]}:
        values["general.name"] = "Phi3"
    elif _MASK in added and added[_MASK].lstrip:
        values["general.name"] = _MODERN_BERT
    return values | _templates(tokenizer.chat_template)


def _templates(template: str | dict[str, str] | None) -> Keys:
    named = dict(template) if isinstance(template, dict) else {"default": template or ""}
    keys: Keys = {_TEMPLATE: named.pop("default", ""), f"{_TEMPLATE}s": sorted(named)}
    keys |= {f"{_TEMPLATE}.{name}": text for name, text in sorted(named.items())}
    return {key: value for key, value in keys.items() if value}


def _special_ids(tokenizer: Any, size: int) -> Keys:
    ids = {theirs: getattr(tokenizer, f"{ours}_token_id") for ours, theirs in _SPECIAL.items()}
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    adds = {"bos": whole[: len(bare)] != bare, "eos": whole[-len(bare) :] != bare}
    if whole[adds["bos"] : len(whole) - adds["eos"]] != bare:
        raise InputError("llama.cpp puts at most one token before a text, and one after it")
    # BERT calls the tokens around a text by other names.
    ids |= {end: whole[at] for end, at in (("bos", 0), ("eos", -1)) if adds[end]}
    keys: Keys = {f"{name}_token_id": x for name, x in ids.items() if x is not None and x < size}
    return keys | {f"add_{end}_token": is_added for end, is_added in adds.items()}


def _vocabulary(tokenizer: Any, size: int, kind: str, architecture: str) -> Keys:
    """Returns a token and its type for each of `size` embeddings, padding where there is none."""
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    has_bytes = kind in ("llama", "gemma4")
    goes_by_looks = architecture not in _AS_MARKED and kind != "t5"
    for token, index in tokenizer.get_vocab().items():
        # An added token without an embedding, such as a pad token, never reaches the model.
        if index >= size and index in added:
            continue
        if index >= size:
            raise InputError(f"the tokenizer has more tokens than the model's {size}")
        tokens[index], types[index] = token, TokenType.NORMAL
        if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif kind == "gemma4" and token in _PRINTED:
            types[index] = TokenType.USER_DEFINED
        elif index in added and (
            added[index].special or (goes_by_looks and _LOOKS_SPECIAL.fullmatch(token))
        ):
            is_unknown = kind in ("llama", "t5") and index == unknown
            types[index] = TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
        # llama.cpp prints such a token as it is, so Gemma's runs of spaces must not be one.
        elif index in added and not (has_bytes and token.startswith("▁")):
            types[index] = TokenType.USER_DEFINED
    return {"tokens": tokens, "token_type": [*map(int, types)]}


def read(values: dict[str, Any], image_tokens: dict[str, str] | None = None) -> Any:
    """Builds the tokenizer that a GGUF file's metadata describes. Returns None without one.

    image_tokens: By the names under which a processor asks for them.
    """
    keys = {key.removeprefix(_KEY): value for key, value in values.items()}
    check_keys(keys, _SCHEMA)
    name, tokens = keys.get("model"), keys.get("tokens")
    if not tokens:
        return None
    if name not in KINDS:
        raise InputError(f"its tokenizer is of the kind {name}; fewbits reads {', '.join(KINDS)}")
    kind = KINDS[name]
    keys["token_type"] = [*keys.get("token_type", ()), *[TokenType.NORMAL] * len(tokens)]
    if name == "bert":  # llama.cpp ignores what such a file says of the tokens around a text.
        tokens = keys["tokens"] = wordpiece_tokens(keys)
        last = keys.get("seperator_token_id", kind.ids["seperator"])
        keys |= {"eos_token_id": last, "add_bos_token": True, "add_eos_token": True}
    ids = {
        ours: index
        for ours, theirs in _SPECIAL.items()
        if 0 <= (index := keys.get(f"{theirs}_token_id", kind.ids.get(theirs, -1))) < len(tokens)
    }
    special = {f"{role}_token": tokens[index] for role, index in ids.items()}
    core = kind.build(keys, special.get("unk_token"))
    core.add_tokens(_added_tokens(keys))
    usual = ("bos",) if name == "gpt2" and known_name(keys["pre"]) in START_WITH_BOS else kind.adds
    ends = [x for x in ("bos", "eos") if keys.get(f"add_{x}_token", x in usual) and x in ids]
    if ends:
        core.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece in ends or piece == "$A"],
            special_tokens=[{"id": x, "ids": [ids[x]], "tokens": [tokens[ids[x]]]} for x in ends],
        )
    template = values.get(_TEMPLATE)
    prefix = f"{_TEMPLATE}."
    if named := {k.removeprefix(prefix): x for k, x in values.items() if k.startswith(prefix)}:
        check_keys(named, dict.fromkeys(named, str), prefix)
        template = {key: text for key, text in ({"default": template} | named).items() if text}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special, **image_tokens or {}
    )


def _added_tokens(keys: Keys) -> list[AddedToken]:
    """Returns the tokens that are found in a text before the rest of it is split."""
    whole = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    name = str(keys.get("general.name")).lower()
    is_phi3 = bool(re.search("phi-?3", name))
    tokens, types, template = keys["tokens"], keys["token_type"], keys.get(_TEMPLATE, "")
    # Like llama.cpp, this mends an end of turn that an older converter did not mark.
    ends = [tokens[end] for end in named_ends({token: i for i, token in enumerate(tokens)})]
    special = {token for token in ends if token in template}
    special |= {*_PRINTED} if keys["model"] == "gemma4" else set()
    return [
        AddedToken(
            token,
            special=role != TokenType.USER_DEFINED or token in special,
            normalized=False,
            lstrip=token == _MASK and _MODERN_BERT in name,
            rstrip=is_phi3 and token not in _PHI3_UNSTRIPPED,
        )
        for token, role in zip(tokens, types, strict=False)
        if role in whole or token in special
    ]
