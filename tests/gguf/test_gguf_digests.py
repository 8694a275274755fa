"""Damage to a GGUF that fewbits wrote, and the recipe file beside it."""

import sys
from pathlib import Path

import gguf
import pytest
from gguf.scripts import gguf_new_metadata
from gguf_models import float_model, quantized_for_gguf, saved, values_in, write
from tiny import byte_tokenizer

import fewbits as fb
from fewbits.models.export.target import Output
from fewbits.workflows.targets import TARGETS


@pytest.fixture
def path(tmp_path):
    return write(quantized_for_gguf(float_model("llama")), tmp_path / "m.gguf")


def flip_a_bit(path, index=-1):
    gguf.GGUFReader(path, "r+").tensors[index].data.reshape(-1).view("u1")[4] ^= 1


@pytest.mark.parametrize("index", [0, 5, -1])
def test_one_flipped_bit_is_an_error_that_names_the_file(run, path, index):
    flip_a_bit(path, index)
    with pytest.raises(ValueError, match=r"m\.gguf is damaged"):
        fb.load_model(path)
    assert "m.gguf is damaged" in run("inspect", path)[2]


def test_a_file_made_like_another_has_digests_of_its_own(run, path):
    source = saved(float_model("llama"), "source")
    assert run("convert", source, "--like", path, "-o", "like.gguf")[0] == 0
    fb.load_model("like.gguf")
    flip_a_bit("like.gguf")
    with pytest.raises(ValueError, match=r"like\.gguf is damaged"):
        fb.load_model("like.gguf")


def test_edited_metadata_is_no_damage_and_keeps_the_check(path, tmp_path, monkeypatch):
    edited = str(tmp_path / "edited.gguf")
    monkeypatch.setattr(sys, "argv", ["", path, edited, "--chat-template", "x", "--force"])
    gguf_new_metadata.main()
    fb.load_model(edited)
    flip_a_bit(edited)
    with pytest.raises(ValueError, match="damaged"):
        fb.load_model(edited)


def test_other_types_under_copied_keys_are_no_damage(path, tmp_path):
    reader, writer = gguf.GGUFReader(path), gguf.GGUFWriter(tmp_path / "wide.gguf", "llama")
    for key, field in [*reader.fields.items()][4:]:
        writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "fewbits.digest.data" in values_in(tmp_path / "wide.gguf")
    fb.load_model(tmp_path / "wide.gguf")


def test_overwriting_replaces_only_our_own_recipe(tmp_path):
    model, beside = float_model("llama"), Path(tmp_path / "m.recipe.toml")

    def save(recipe):
        TARGETS["gguf"].write(model, Output(tmp_path / "m.gguf", True, byte_tokenizer(), recipe))
        return {each.name for each in tmp_path.iterdir()} - {"m.gguf", beside.name}

    assert save(fb.Recipe("int4")) == save(fb.Recipe("int5")) == set()
    beside.write_text(edited := beside.read_text() + "# mine\n")
    with pytest.warns(UserWarning, match="kept as m.recipe.toml.bak"):
        assert save(fb.Recipe("int8")) == {"m.recipe.toml.bak"}
    assert (tmp_path / "m.recipe.toml.bak").read_text() == edited
    assert fb.Recipe.load(beside) == fb.Recipe("int8")
