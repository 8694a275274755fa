"""Embedding models through GGUF. tests/checks/check_llama_cpp.py runs the same files."""

import gguf
import pytest
import torch
import transformers
from gguf_embedders import EMBEDDERS, embedder, saved_embedder, vectors
from gguf_models import float_model, saved, values_in

from fewbits.checkpoints.embedding import read_pipeline

QUICK = "cased bert", "bidirectional qwen3", "gemma"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in EMBEDDERS]
)
def test_the_vectors_come_back_from_the_file(run, name):
    pytest.importorskip("sentence_transformers")
    source = embedder(name, "source")
    assert run("convert", source, "--to", "gguf", "-o", "m.gguf")[0] == 0
    assert run("convert", "m.gguf", "--to", "float", "-o", "back")[0] == 0
    torch.testing.assert_close(vectors("back"), vectors(source), atol=1e-4, rtol=0)


def test_a_decoder_is_written_as_an_embedder(run):
    assert run("convert", embedder("qwen3", "source"), "--to", "gguf", "-o", "m.gguf")[0] == 0
    values = values_in("m.gguf")
    assert values["qwen3.pooling_type"] == gguf.PoolingType.LAST
    assert (values["tokenizer.ggml.add_eos_token"], values["tokenizer.ggml.eos_token_id"]) == (
        1,
        257,
    )
    assert read_pipeline("m.gguf").prompts == {"query": "Find: "}


def test_the_context_is_the_embedders_limit(run):
    assert run("convert", embedder("cased bert", "source"), "--to", "gguf", "-o", "m.gguf")[0] == 0
    shapes = {x.name: x.data.shape for x in gguf.GGUFReader("m.gguf").tensors}
    assert values_in("m.gguf")["bert.context_length"] == shapes["position_embd.weight"][0] == 24


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("bert", {"dense": [(32, False)]}, "Dense module in its bert"),
        ("bert", {"truncate_dim": 8}, "truncate_dim"),
        ("qwen3", {"dense": [(32, False)], "activation": "Tanh"}, "activation Tanh"),
        ("bert", {"pooling": "max"}, "pooling by max"),
        ("bert", {"prompts": {"q": "Find: "}, "default_prompt_name": "q"}, "default prompt"),
        ("bert", {"prompts": {"q": "Find: "}, "include_prompt": False}, "include_prompt"),
        ("qwen3", {"do_lower_case": True}, "do_lower_case"),
        ("t5", {}, "t5"),
    ],
)
def test_what_llama_cpp_would_not_apply_is_refused(run, tmp_path, name, settings, cause):
    source = saved_embedder("source", name, **settings)
    status, _, err = run("quantize", source, "--to", "gguf", "-o", "m.gguf")
    assert (status != 0, cause in err, (tmp_path / "m.gguf").exists()) == (True, True, False)


def test_like_needs_a_file_with_the_same_pipeline(run):
    source, plain = embedder("bidirectional qwen3", "source"), saved_embedder("plain", "qwen3")
    for folder in source, plain:
        assert run("convert", folder, "--to", "gguf", "-o", f"{folder}.gguf")[0] == 0
    assert (
        "this model's Dense module" in run("convert", source, "--like", "plain.gguf", "-o", "a")[2]
    )
    assert run("convert", source, "--like", "source.gguf", "-o", "b.gguf")[0] == 0
    assert read_pipeline("b.gguf").max_seq_length == read_pipeline("source.gguf").max_seq_length


def test_a_reranker_is_refused_by_name(run):
    encoder = float_model("bert")
    assert run("convert", saved(encoder, "encoder"), "--to", "gguf", "-o", "m.gguf")[0] == 0
    saved(transformers.BertForSequenceClassification(encoder.config), "reranker")
    for option in ("--to", "gguf"), ("--like", "m.gguf"):
        status, _, err = run("convert", "reranker", *option, "-o", "out.gguf")
        assert (status != 0, "reranker" in err.replace("convert reranker", "")) == (True, True)
    field = gguf.GGUFReader("m.gguf", "r+").fields["bert.pooling_type"]
    field.parts[field.data[0]][0] = gguf.PoolingType.RANK
    assert "it is a reranker" in run("convert", "m.gguf", "--to", "float", "-o", "back")[2]
