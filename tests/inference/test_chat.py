from unittest import mock

import pytest
import torch
from tiny import TEXTS, trained_tokenizer

from fewbits.inference import chat, detokenizer


def streamed(tokenizer, ids):
    """Returns the pieces that a reply's stream passes on, and its final text."""
    pieces = []
    stream = chat._Stream(tokenizer, pieces.append)
    for step in [[0, 1], *([token] for token in ids)]:
        stream.put(torch.tensor(step))
    stream.end()
    return pieces, stream.text


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "smollm", "sentencepiece"])
def test_a_streamed_reply_is_the_decoded_text(name):
    tokenizer = trained_tokenizer(name)
    for text in TEXTS:
        ids = tokenizer(text).input_ids
        pieces, final = streamed(tokenizer, ids)
        assert "".join(pieces) == final == tokenizer.decode(ids, skip_special_tokens=True)
        assert pieces[-1] == ""


@pytest.mark.parametrize("name", ["qwen2", "smollm", "sentencepiece"])
def test_any_tokens_stream_alike_with_and_without_decode_stream(name):
    tokenizer = trained_tokenizer(name)
    assert detokenizer._decodes_incrementally(tokenizer) == (name != "sentencepiece")
    for ids in torch.randint(len(tokenizer), (200, 20)).tolist():
        pieces, final = streamed(tokenizer, ids)
        with mock.patch.object(detokenizer, "_decodes_incrementally", return_value=False):
            expected_pieces, expected = streamed(tokenizer, ids)
        assert ("".join(pieces), final) == ("".join(expected_pieces), expected)
