"""Streamed text, against each kind of tokenizer's own decoding."""

import random
from functools import cache
from unittest import mock

import pytest
import transformers
from tiny import trained_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fewbits.runtime.text.detokenizer import Detokenizer, token_bytes, token_text

SCRIPTS = [
    "It isn't Bob's , is it ? We've no ' idea ' .",
    "Привет, мир",
    "こんにちは世界",
    "مرحبا بالعالم",
    "नमस्ते दुनिया",
    "a 👩‍👩‍👧 b 𝄞",
    "naïve\n\n  café \ufffd",
]
KINDS = ["qwen2", "sentencepiece", "wordpiece", "unigram", "python"]


@cache
def tokenizer_of(kind):
    letters = sorted({*"".join(SCRIPTS).lower()} - {" ", "\n"})
    if kind == "wordpiece":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "re", "ve", "n't", "'s", *letters]
        vocabulary = {x: i for i, x in enumerate([*words, *(f"##{x}" for x in letters)])}
        return transformers.BertTokenizer(vocabulary, clean_up_tokenization_spaces=True)
    if kind == "unigram":
        pieces = ["<unk>", "</s>", "▁", "▁a", "▁'", "▁n", "▁.", *letters]
        core = Tokenizer(models.Unigram([(x, -1.0) for x in pieces], 0))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            unk_token="<unk>",
            eos_token="</s>",
            clean_up_tokenization_spaces=True,
        )
    return transformers.CanineTokenizer() if kind == "python" else trained_tokenizer(kind)


def pieces_of(tokenizer, ids, stops=(), context=()):
    detokenizer, pieces = Detokenizer(tokenizer, stops, context), []
    for token in ids:
        pieces += [] if detokenizer.stop else [detokenizer.add(token)]
    return [*pieces, detokenizer.end()]


def random_ids(tokenizer, chance):
    """Returns parts of real texts, among special tokens and any others."""
    ids = []
    for _ in range(chance.randrange(8)):
        text = tokenizer.encode(chance.choice(SCRIPTS), add_special_tokens=False)
        ids += text[chance.randrange(3) : chance.randrange(len(text) + 3)]
        ids += chance.choices(range(min(600, len(tokenizer))), k=chance.randrange(4))
        ids += chance.choices(tokenizer.all_special_ids, k=chance.randrange(2))
    return ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_join_to_the_tokenizers_decoding(kind):
    tokenizer, chance = tokenizer_of(kind), random.Random(0)
    for _ in range(150):
        ids = random_ids(tokenizer, chance)
        assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_completion_goes_on_from_a_prompt_in_any_script(kind):
    tokenizer = tokenizer_of(kind)
    for text in (f"{a}{b}" for a in SCRIPTS[1:] for b in SCRIPTS[1:4]):
        ids = tokenizer.encode(text)
        whole = tokenizer.decode(ids, skip_special_tokens=True)
        for cut in range(1, len(ids), 2):
            before = tokenizer.decode(ids[:cut], skip_special_tokens=True)
            rest = "".join(pieces_of(tokenizer, ids[cut:], context=ids[:cut]))
            if whole.startswith(before):
                assert before + rest == whole
            elif "\ufffd" in before:  # The completion starts with the character that was cut.
                assert whole.endswith(rest)
                assert not rest[0].isascii()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", [" ".join(SCRIPTS), "世", " ", "\ufffd"])
def test_the_work_grows_linearly(kind, text):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode(text * 1000, add_special_tokens=False)[:1000]
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        pieces_of(tokenizer, ids, ["never"])
    assert sum(len(call.args[0]) for call in decode.call_args_list) <= 30 * len(ids) + 30


def test_text_is_shown_as_soon_as_it_is_settled():
    tokenizer = tokenizer_of("qwen2")
    ids = [token for letter in "a世b" for token in tokenizer.encode(letter)]
    assert pieces_of(tokenizer, ids) == ["a", "", "", "世", "b", ""]


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["END"], "a naïve — 中文\n ENEN"),
        (["中文", "more"], "a naïve — "),
        (["\n"], "a naïve — 中文"),
        (["</s>"], "a naïve — 中文\n EN"),
        (["N</s>E"], "a naïve — 中文\n E"),
        (["</s>EN"], "a naïve — 中文\n EN"),
        (["NEN"], "a naïve — 中文\n E"),
        (["</s>x", "/s", "ENDS"], "a naïve — 中文\n ENENEND and more EN"),
    ],
)
def test_stop_strings_never_show_and_other_text_is_not_lost(kind, stops, expected):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode("a naïve — 中文\n EN</s>ENEND and more EN", add_special_tokens=False)
    pieces = pieces_of(tokenizer, ids, stops)
    assert "".join(pieces) == expected
    if stops == ["\n"]:
        assert tokenizer.decode(ids[: len(pieces) - 1]).endswith("文\n")


def test_a_token_beyond_the_tokenizer_has_no_text():
    tokenizer = tokenizer_of("sentencepiece")
    first, *rest = tokenizer.encode("世", add_special_tokens=False)[-3:]
    assert "".join(pieces_of(tokenizer, [first, 10**5, *rest])) == "世"


@pytest.mark.parametrize("kind", KINDS[:2])
def test_tokens_spell_their_text(kind):
    tokenizer, text = tokenizer_of(kind), "the naïve 𝄞 fox"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(token_bytes(tokenizer, token) for token in ids).decode().lstrip() == text
    assert "".join(token_text(tokenizer, token) for token in ids).endswith(" fox")
