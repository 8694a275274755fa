"""The tokens at which llama.cpp ends a reply."""

from collections.abc import Mapping
from typing import Any

from fewbits.utils.schemas import check_keys

# llama.cpp ends a reply at a token with any of these names, whatever the model's files say.
_NAMES = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|return|>",
    "<|call|>", "<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "<|endoftext|>",
    "<|end_of_text|>", "</s>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]",
    "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # These pad or separate the files of a code model's training text.
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>",
    "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>",
)  # fmt: skip
# Where a pair of these exists, as in gpt-oss, <|end|> only divides one reply into messages.
_CHANNEL_ENDS = {"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}
# Where one of these exists, as in Gemma 4, </s> is HTML.
_WITH_HTML = {"<|tool_response>", "<|plamo:eos|>"}
_KEYS = [
    f"tokenizer.ggml.{name}_token_id"
    for name in ("eos", "eom", "eot", "fim_pad", "fim_rep", "fim_sep")
]
OLLAMA_KEY = "tokenizer.ggml.eos_token_ids"  # Ollama's own engine reads a list instead.
_TOKENS = "tokenizer.ggml.tokens"
_SCHEMA = dict.fromkeys(_KEYS, int) | {OLLAMA_KEY: list[int], _TOKENS: list[str]}


def named_ends(vocabulary: Mapping[str, int]) -> list[int]:
    known = vocabulary.keys()
    others = {"<|end|>"} if any(pair <= known for pair in _CHANNEL_ENDS) else set()
    others |= set() if known.isdisjoint(_WITH_HTML) else {"</s>"}
    return [vocabulary[name] for name in _NAMES if name in known and name not in others]


def ends_in(values: dict[str, Any]) -> list[int]:
    """Returns the tokens that end a reply by a file's metadata, with its end of sequence first."""
    check_keys(values, _SCHEMA)
    tokens = values.get(_TOKENS, ())
    keyed = [*(values[key] for key in _KEYS if key in values), *values.get(OLLAMA_KEY, ())]
    valid = (end for end in keyed if end >= 0 and (not tokens or end < len(tokens)))
    return [*dict.fromkeys([*valid, *named_ends({token: i for i, token in enumerate(tokens)})])]
