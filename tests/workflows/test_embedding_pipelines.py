"""An embedder's whole pipeline, with sentence-transformers as the oracle."""

import json
import shutil
from contextlib import closing

import pytest
import torch
import transformers
from embedders import (
    TEXTS,
    WIDTH,
    edit_json,
    save_bert,
    save_decoder,
    save_embedder,
    their_vectors,
)
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize
from tiny import byte_tokenizer, other_model
from torch import nn

import fewbits as fb
import fewbits.hf
from fewbits.checkpoints import sentence_transformers
from fewbits.checkpoints.embedding import read_pipeline
from fewbits.checkpoints.sources import located
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.runtime.worker import Worker
from fewbits.workflows.embedder import Embedder

PROMPTS = {"prompts": {"query": "query: ", "other": "Far "}, "default_prompt_name": "query"}
MODES = "weightedmean", "cls", "lasttoken", "max", "mean_sqrt_len_tokens", "mean"


def our_vectors(source, texts=TEXTS, prompt_name=None):
    with closing(Worker()) as worker:
        embedder = Embedder(fb.load_model(source), load_tokenizer(located(source)), None, worker, 1)
        vectors = embedder.submit(texts, prompt_name).future.result()
    return torch.stack([*map(torch.from_numpy, vectors)])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def with_everything(folder, base):
    norm = LayerNorm(24)
    nn.init.normal_(norm.norm.bias)
    steps = (
        Dense(6 * WIDTH, 24, use_residual=True),
        Dropout(),
        Dense(24, 24, bias=False, activation_function=nn.GELU(), use_residual=True),
        norm,
        Normalize(),
    )
    pooling = {"pooling_mode": MODES, "include_prompt": False}
    transformer = {"max_seq_length": 40, "do_lower_case": True}
    return save_embedder(folder, base, pooling, steps, transformer, truncate_dim=20, **PROMPTS)


def in_the_old_layout(folder, base):
    """Has the transformer in a subfolder, flags for pooling, and folders of unusual names."""
    save_embedder(folder.with_name("new"), base, steps=[Dense(WIDTH, 16)])
    shutil.copytree(base, folder / "0_BERT")
    shutil.copytree(folder.with_name("new") / "2_Dense", folder / "head/projection")
    (folder / "pool").mkdir()
    paths = {"Transformer": "0_BERT", "Pooling": "pool", "Dense": "head/projection"}
    files = {
        "0_BERT/sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": True},
        "pool/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True},
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ],
    }
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def on_a_decoder(folder, base, has_head=True):
    """Has the config and the weights of the language model, as published ones have."""
    save_embedder(
        folder, save_decoder(base), {"pooling_mode": "lasttoken"}, [Normalize()], **PROMPTS
    )
    shutil.copy(base / "config.json", folder)
    if has_head:
        shutil.copy(base / "model.safetensors", folder)
    return folder


def with_a_chat_template(folder, base):
    base, transformer = save_decoder(base, has_template=True), {"max_seq_length": 48}
    return save_embedder(folder, base, {"pooling_mode": "lasttoken"}, (), transformer, **PROMPTS)


def named_for_a_head(folder, base):
    save_embedder(folder, base)
    edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    return folder


def of_a_masked_language_model(folder, base):
    save_embedder(folder, base)
    return save_bert(folder, "BertForMaskedLM")


def cut_on_the_left(folder, base):
    edit_json(base / "tokenizer_config.json", truncation_side="left")
    return save_embedder(folder, base, transformer={"max_seq_length": 20})


KINDS = {
    "plain": save_embedder,
    "everything": with_everything,
    "old": in_the_old_layout,
    "decoder": on_a_decoder,
    "headless decoder": lambda folder, base: on_a_decoder(folder, base, has_head=False),
    "chat": with_a_chat_template,
    "misnamed": named_for_a_head,
    "masked": of_a_masked_language_model,
    "left": cut_on_the_left,
}


@pytest.fixture
def embedder(request, tmp_path):
    return KINDS[request.param](tmp_path / "model", save_bert(tmp_path / "base"))


@pytest.mark.parametrize("embedder", KINDS, indirect=True)
def test_the_vectors_are_those_of_sentence_transformers(embedder):
    texts = [*TEXTS, "It is far, is it? " * 3000, " " * 20000 + "cat"]
    assert_same(our_vectors(embedder, texts), their_vectors(embedder, texts))


@pytest.mark.parametrize("embedder", ["everything", "chat"], indirect=True)
def test_a_named_prompt_and_a_description_that_is_written_again(embedder, tmp_path):
    expected = their_vectors(embedder, prompt_name="other")
    assert_same(our_vectors(embedder, prompt_name="other"), expected)
    fb.load_model(embedder).save_pretrained(written := tmp_path / "written")
    load_tokenizer(embedder).save_pretrained(written)
    sentence_transformers.write(read_pipeline(embedder), written, WIDTH)
    assert_same(their_vectors(written, prompt_name="other"), expected)


def test_an_encoder_of_t5(tmp_path):
    other_model("T5ForConditionalGeneration")[0].save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    edit_json(base / "tokenizer_config.json", pad_token="</s>", model_max_length=64)
    (base / "chat_template.jinja").unlink()
    folder = save_embedder(tmp_path / "model", base)
    for name in "config.json", "model.safetensors":
        shutil.copy(base / name, folder)
    assert_same(our_vectors(folder), their_vectors(folder))


@pytest.mark.parametrize("embedder", ["everything", "old", "decoder", "masked"], indirect=True)
def test_the_report_gives_the_cosine_of_the_saved_folder(embedder, quantize, run, tmp_path):
    (tmp_path / "text").write_text(text := "A Cat is far")
    document = quantize("--json", "--weights", "int3", "--text", "text", source=embedder)
    saved, original = their_vectors("out", [text]), their_vectors(embedder, [text])
    cosine = float(torch.cosine_similarity(saved, original))
    assert 1 - document["cosine"] == pytest.approx(1 - cosine, rel=0.01)
    assert (document["kl"], document["perplexity"]) == (None, None)
    assert_same(our_vectors("out"), their_vectors("out"))
    assert run("convert", "out", "--to", "float", "-o", "floats")[0] == 0
    assert torch.cosine_similarity(their_vectors("floats"), their_vectors("out")).min() > 0.99


@pytest.mark.parametrize("embedder", ["headless decoder"], indirect=True)
def test_an_embedder_on_a_decoder_is_one_everywhere(embedder, quantize, run):
    document = quantize("--json", source=embedder)
    assert (document["recipe"]["weights"], document["pooling"]) == ("int8:g128", "lasttoken")
    assert "int8:g128" in run("estimate", embedder)[1]
    assert "Cosine" in run("compare", embedder, "out", "--max-tokens", 64)[1]
    for command in ("generate", embedder, "Hi"), ("chat", "out"):
        status, _, err = run(*command)
        assert (status, "embedding model" in err) == (1, True), err
    with_head = transformers.Qwen3ForCausalLM.from_pretrained(embedder)
    report = fb.evaluate(fb.load_model("out"), with_head, torch.arange(20))
    assert report.kl is None
    assert 0.99 < report.cosine < 1


@pytest.mark.parametrize("embedder", ["everything"], indirect=True)
def test_each_model_is_compared_through_its_own_modules(embedder, run, tmp_path):
    other = shutil.copytree(embedder, tmp_path / "other")
    tensors = load_file(file := other / "2_Dense/model.safetensors")
    save_file({name: -values for name, values in tensors.items()}, file)
    (tmp_path / "text").write_text(text := "A Cat is far")
    (row,) = json.loads(run("compare", embedder, other, "--text", "text", "--json")[1])["rows"]
    expected = torch.cosine_similarity(*(their_vectors(x, [text]) for x in (embedder, other)))
    assert row["cosine"] == pytest.approx(float(expected), abs=1e-4)
    assert row["cosine"] < 0.9
    assert "modules after pooling" in run("estimate", embedder)[1]


def retyped(kind):
    def change(folder):
        entries = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([*entries[:2], entries[2] | kind]))

    return change


def edited(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (retyped({"type": "sentence_transformers.models.LSTM"}), "module LSTM (2_Dense)"),
        (retyped({"type": "pylate.models.Dense.Dense"}), "module pylate.models.Dense.Dense"),
        (retyped({"path": "../base"}), "outside its folder"),
        (edited("2_Dense/config.json", activation_function="own.Swish"), "activation own.Swish"),
        (edited("2_Dense/config.json", module_input_name="token_embeddings"), "token_embeddings"),
        (edited("2_Dense/config.json", out_features=9), "linear.weight"),
        (edited("1_Pooling/config.json", pooling_mode=["cls", "max"]), "takes 64 values"),
        (edited("1_Pooling/config.json", pooling_mode="median"), "pools by 'median'"),
        (edited("sentence_bert_config.json", config_args={"is_causal": False}), "config_args"),
        (edited("sentence_bert_config.json", max_seq_length="long"), "max_seq_length"),
        (edited("config_sentence_transformers.json", default_prompt_name="x"), "prompt 'x'"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "pickled"),
        (lambda folder: (folder / "2_Dense/model.safetensors").write_text("x"), "damaged"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), "missing"),
    ],
)
def test_what_cannot_be_applied_is_refused_before_the_work(run, tmp_path, change, cause):
    change(save_embedder(tmp_path / "model", save_bert(tmp_path / "base"), steps=[Dense(WIDTH, 8)]))
    (tmp_path / "model/model.safetensors").write_text("never read")
    status, _, err = run("quantize", "model", "-o", "out")
    assert (status, cause in " ".join(err.split())) == (1, True), err


@pytest.mark.exhaustive
def test_minilm_cuts_a_long_text_where_sentence_transformers_does():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "Far. " * 120 + "Cats. " * 105]
    assert_same(our_vectors(name, texts), their_vectors(name, texts))
