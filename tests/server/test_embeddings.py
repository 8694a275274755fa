"""/v1/embeddings: prompts, long inputs, and ids that come from another tokenizer."""

import random
from unittest import mock

import openai
import pytest
import torch
import transformers
from embedders import TEXTS, save_bert, save_embedder, their_vectors, word_pieces
from served import served
from tiny import TEXTS as MIXED_TEXTS
from tiny import trained_tokenizer

from fewbits.contents.pipeline import Pipeline
from fewbits.execution.text_encoder import TextEncoder

# "The quick brown fox jumps over the lazy dog" in cl100k_base, which LangChain sends
TIKTOKEN = [791, 4062, 14198, 39935, 35308, 927, 279, 16053, 5679]


def test_the_route_applies_the_whole_description(tmp_path):
    base, short = save_bert(tmp_path / "base"), {"max_seq_length": 40}
    folder = save_embedder(tmp_path / "model", base, transformer=short, prompts={"query": "a: "})
    ids = [word_pieces().encode(text) for text in TEXTS]
    with served(folder, "--name", "m") as server:

        def embed(inputs, **fields):
            answer = server.client.embeddings.create(model="m", input=inputs, extra_body=fields)
            return torch.tensor([entry.embedding for entry in answer.data])

        for ours, theirs in (
            (embed(TEXTS), their_vectors(folder)),
            (embed(ids), their_vectors(folder)),
            (embed(TEXTS, prompt_name="query"), their_vectors(folder, prompt_name="query")),
        ):
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        for inputs, fields, cause in (
            ([TIKTOKEN], {}, "check_embedding_ctx_length=False"),
            (ids[0][1:-1], {}, r"\[2, \.\.\., 3\].*check_embedding_ctx_length=False"),
            ("cat", {"prompt_name": "x"}, "this model has .*query"),
            (ids, {"prompt_name": "query"}, "get no prompt"),
            (["cat"] * 2049, {}, "2,?048"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                embed(inputs, **fields)


@pytest.mark.parametrize("name", ["sentencepiece", "qwen2", "llama-bpe", "smollm"])
def test_ids_are_told_from_anothers_without_special_tokens_at_both_ends(name):
    tokenizer, generator = trained_tokenizer(name), random.Random(0)
    encoder = TextEncoder(tokenizer, Pipeline())
    for text in *TEXTS, *MIXED_TEXTS, "  a\n\n\nb  c":
        ids = tokenizer.encode(text)
        assert not any(encoder.flaw(ids[: end + 1], 512) for end in range(len(ids))), text
    start = tokenizer.encode("")
    foreign = [start + generator.choices(range(3, 550), k=30) for _ in range(20)]
    assert all(encoder.flaw(ids, 512) for ids in foreign)


def test_only_the_start_of_a_huge_text_is_tokenized():
    encoder, call = TextEncoder(word_pieces(), Pipeline()), transformers.BertTokenizer.__call__
    with mock.patch.object(transformers.BertTokenizer, "__call__", autospec=True) as spy:
        spy.side_effect = call
        ids = encoder.cut(encoder.encode("the cat " * 500_000, "", 256), 256)
    assert ids == word_pieces().encode("the cat " * 127)
    assert sum(len(each.args[1]) for each in spy.call_args_list) < 20_000
