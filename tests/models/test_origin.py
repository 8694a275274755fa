"""The files and tensors that came with a model go along, however it is saved."""

import shutil

import embedders
import gguf_models
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers.sentence_transformer import modules
from tiny import save_tiny_model, vision_language_model

import fewbits as fb
import fewbits.hf


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def embedder(tmp_path):
    steps = [modules.Dense(64, 64), modules.Normalize()]
    embedders.save_embedder(tmp_path / "float", embedders.save_bert(tmp_path / "bert"), steps=steps)
    fb.save_model(fb.quantize_model(fb.load_model(tmp_path / "float"), "int8"), tmp_path / "saved")
    return tmp_path / "saved"


def test_a_relative_path_outlasts_a_change_of_directory(embedder, monkeypatch):
    before = files(embedder)
    monkeypatch.chdir(embedder.parent)
    model = fb.load_model(embedder.name)
    monkeypatch.chdir(embedder)
    fb.save_model(model, ".", overwrite=True)
    assert files(embedder) == before
    assert model.name_or_path == embedder.name


def test_a_model_whose_folder_has_moved_does_not_overwrite_it(embedder):
    model, before = fb.load_model(embedder), files(embedder)
    moved = embedder.rename(embedder.with_name("moved"))
    with pytest.raises(ValueError, match="is gone"):
        fb.save_model(model, moved, overwrite=True)
    with pytest.warns(UserWarning, match="is gone"):
        fb.save_model(model, moved.with_name("new"))
    model.name_or_path = str(moved)
    fb.save_model(model, moved, overwrite=True)
    assert files(moved) == before


def test_save_pretrained_keeps_an_embedders_pipeline(embedder, tmp_path):
    fb.load_model(embedder).save_pretrained(tmp_path / "again")
    for name in "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors":
        assert (tmp_path / "again" / name).read_bytes() == (embedder / name).read_bytes()


def test_an_embedder_that_has_lost_its_modules_is_refused(embedder):
    (embedder / "modules.json").unlink()
    shutil.rmtree(embedder / "2_Dense")
    with pytest.warns(UserWarning, match="removed"), pytest.raises(OSError, match="has lost its"):
        fb.save_model(fb.load_model(embedder), embedder.with_name("other"))


def test_a_flipped_bit_in_a_config_is_named(embedder):
    path = embedder / "config.json"
    path.write_text(path.read_text().replace("1e-12", "1e-02"))
    with pytest.warns(UserWarning, match="config.json has changed"):
        fb.load_model(embedder)


def test_an_embedder_on_t5s_encoder_loads_as_that(tmp_path):
    tokenizer = embedders.word_pieces()
    sizes = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), **sizes)
    gguf_models.saved(transformers.T5EncoderModel(config), tmp_path / "t5", tokenizer)
    embedders.save_embedder(tmp_path / "embedder", tmp_path / "t5")
    assert type(fb.load_model(tmp_path / "embedder")) is transformers.T5EncoderModel


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_a_prediction_head_outlasts_dequantizing(name, tmp_path):
    gguf_models.saved_with_head(name, tmp_path / "float")
    model = fb.quantize_model(fb.load_model(tmp_path / "float"))
    model.dequantize().save_pretrained(tmp_path / "merged")
    before, after = (load_file(tmp_path / x / "model.safetensors") for x in ("float", "merged"))
    head = [key for key in before if key.startswith(("mtp.", "model.layers.2."))]
    assert head
    for key in head:
        torch.testing.assert_close(after[key].float(), before[key].float(), rtol=0, atol=0.02)


def test_a_saved_bfloat16_model_dequantizes(tmp_path):
    save_tiny_model(tmp_path / "float")
    model = fb.quantize_model(fb.load_model(tmp_path / "float"), fb.Recipe(activations="bfloat16"))
    fb.save_model(model, tmp_path / "saved")
    assert {each.dtype for each in model.dequantize().parameters()} == {torch.bfloat16}


def test_the_default_config_keeps_8_bits_in_a_vision_tower(tmp_path):
    gguf_models.saved(vision_language_model("llava"), tmp_path / "float")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "float", quantization_config=fewbits.hf.FewbitsConfig()
    )
    weights = dict(model.named_parameters())
    assert {str(x.format) for k, x in weights.items() if k.endswith("fc1.weight")} == {"int8:g32"}
    assert {str(x.format) for k, x in weights.items() if "up_proj" in k} == {"int4:g32"}


def test_overwriting_keeps_a_fine_tune_of_an_export(run, tmp_path):
    save_tiny_model("float")
    fb.save_model(fb.quantize_model(fb.load_model("float")), "saved")
    assert run("convert", "saved", "--to", "float", "-o", "export")[0] == 0
    transformers.AutoModelForCausalLM.from_pretrained("export").save_pretrained(tmp_path / "mine")
    mine = (tmp_path / "mine/model.safetensors").read_bytes()
    assert run("convert", "saved", "--to", "float", "-o", tmp_path / "mine", "--overwrite")[0] == 0
    assert (tmp_path / "mine/model.safetensors.bak").read_bytes() == mine


def test_gguf_refuses_an_embedder_that_cuts_a_text_on_the_left(run, embedder):
    embedders.edit_json(
        embedder.with_name("float") / "tokenizer_config.json", truncation_side="left"
    )
    status, _, error = run("convert", embedder.with_name("float"), "--to", "gguf", "-o", "m.gguf")
    assert status
    assert "truncation_side" in error
