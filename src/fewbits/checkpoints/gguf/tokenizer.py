"""Reads and writes the tokenizer in a GGUF file's metadata."""

import json
import re
from typing import Any

import gguf
import transformers
from gguf import TokenType
from tokenizers import AddedToken, processors

from fewbits.checkpoints.gguf.pre_tokenizers import IGNORE_MERGES, known_name
from fewbits.checkpoints.gguf.tokenizer_kinds import KINDS, Keys, wordpiece_tokens
from fewbits.checkpoints.gguf.writer import add_values
from fewbits.errors import InputError
from fewbits.utils.schemas import require_schema

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL = {
    "bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator",
    "mask": "mask",
}  # fmt: skip
_FLAGS = "add_space_prefix", "normalizer.lowercase", "normalizer.strip_accents"
_SCHEMA = (
    {"model": str, "pre": str, "tokens": [str], "merges": [str], "scores": [float]}
    | {"token_type": [int], "precompiled_charsmap": [int], _TEMPLATE: str, f"{_TEMPLATE}s": [str]}
    | {f"{name}_token_id": int for name in _SPECIAL.values()}
    | dict.fromkeys(_FLAGS, bool)
)
# In a file named for Phi-3, llama.cpp drops the white space after every added token but these.
_PHI3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"


def write(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    """Adds a tokenizer to a GGUF file, and raises if llama.cpp would tokenize differently."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    spec: Any = json.loads(core.to_str()) if core else {"model": {"type": type(tokenizer).__name__}}
    kind = {"BPE": "gpt2", "WordPiece": "bert", "Unigram": "t5"}.get(spec["model"]["type"])
    if kind is None:
        raise InputError(
            "fewbits writes BPE, WordPiece and Unigram tokenizers to GGUF, "
            f"not {spec['model']['type']}"
        )
    if kind == "gpt2" and spec["model"]["byte_fallback"]:
        kind = "gemma4" if writer.arch == "gemma4" else "llama"
    keys = {"model": kind} | _vocabulary(tokenizer, size, kind) | _special_ids(tokenizer, size)
    add_values(writer, keys | KINDS[kind].write(tokenizer, spec, keys), _KEY)
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    if any(x.rstrip for x in added.values()) and {"</s>", *_PHI3_UNSTRIPPED} <= {*keys["tokens"]}:
        writer.add_name("Phi3")
    if template := tokenizer.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def _special_ids(tokenizer: Any, size: int) -> Keys:
    ids = {theirs: getattr(tokenizer, f"{ours}_token_id") for ours, theirs in _SPECIAL.items()}
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    adds = {"bos": whole[: len(bare)] != bare, "eos": whole[-len(bare) :] != bare}
    # BERT calls the tokens around a text by other names.
    ids |= {end: whole[at] for end, at in (("bos", 0), ("eos", -1)) if adds[end]}
    keys: Keys = {f"{name}_token_id": x for name, x in ids.items() if x is not None and x < size}
    return keys | {f"add_{end}_token": is_added for end, is_added in adds.items()}


def _vocabulary(tokenizer: Any, size: int, kind: str) -> Keys:
    """Returns a token and its type for each of `size` embeddings, padding where there is none."""
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    has_bytes = kind in ("llama", "gemma4")
    for token, index in tokenizer.get_vocab().items():
        # An added token without an embedding, such as a pad token, never reaches the model.
        if index >= size and index in added:
            continue
        if index >= size:
            raise InputError(f"the tokenizer has more tokens than the model's {size}")
        tokens[index], types[index] = token, TokenType.NORMAL
        if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif index in added and added[index].special:
            is_unknown = kind in ("llama", "t5") and index == unknown
            types[index] = TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
        # llama.cpp prints such a token as it is, so Gemma's runs of spaces must not be one.
        elif index in added and not (has_bytes and token.startswith("▁")):
            types[index] = TokenType.USER_DEFINED
    return {"tokens": tokens, "token_type": [*map(int, types)]}


def read(values: dict[str, Any]) -> Any:
    """Builds the tokenizer that a GGUF file's metadata describes. Returns None without one."""
    keys = {key.removeprefix(_KEY): value for key, value in values.items()}
    require_schema(keys, _SCHEMA, "")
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
    usual = ("bos",) if name == "gpt2" and known_name(keys["pre"]) in IGNORE_MERGES else kind.adds
    ends = [x for x in ("bos", "eos") if keys.get(f"add_{x}_token", x in usual) and x in ids]
    if ends:
        core.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece in ends or piece == "$A"],
            special_tokens=[{"id": x, "ids": [ids[x]], "tokens": [tokens[ids[x]]]} for x in ends],
        )
    template = values.get(_TEMPLATE)
    if named := {key: values.get(f"{_TEMPLATE}.{key}") for key in values.get(f"{_TEMPLATE}s", ())}:
        template = {key: text for key, text in ({"default": template} | named).items() if text}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special
    )


def _added_tokens(keys: Keys) -> list[AddedToken]:
    """Returns the tokens that are found in a text before the rest of it is split."""
    whole = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    is_phi3 = bool(re.search("phi-?3", str(keys.get("general.name")).lower()))
    return [
        AddedToken(
            token,
            special=role != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in _PHI3_UNSTRIPPED,
        )
        for token, role in zip(keys["tokens"], keys["token_type"], strict=False)
        if role in whole
    ]
