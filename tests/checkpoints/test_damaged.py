"""Checkpoints come from strangers: each fault gets one line that names it."""

import json
import random
import shutil
import struct

import pytest
import strangers
import torch
from safetensors.torch import load_file, save_file
from strangers import Type, edit_json
from tiny import tiny_model

import fewbits as fb

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def refused(run, tmp_path):
    def refused(source, cause, inspect_too=True):
        commands = [("convert", source, "--to", "float", "-o", "out")]
        if inspect_too:
            commands.append(("inspect", source))
        for command in commands:
            status, out, err = run(*command)
            assert (status, out, err.count("\n")) == (1, "", 1), command
            assert cause in err
        assert not (tmp_path / "out").exists()

    return refused


def change(folder, name, edit):
    tensors = {
        key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()
    }
    if (edited := edit(tensors.pop(name))) is not None:
        tensors[name] = edited.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_truncated_file(refused, tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "m") / "model.safetensors"
    whole = path.read_bytes()
    for damaged in whole[:-1], whole[:100], b"", struct.pack("<Q", 2**62) + whole[8:]:
        path.write_bytes(damaged)
        refused("m", "model.safetensors")


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("absent.safetensors", "lacks its shard absent.safetensors"),
        ("../other.safetensors", "outside its folder"),
        ("..\\other.safetensors", "outside its folder"),
        ("ABSOLUTE", "outside its folder"),
        ("weights.bin", "not safetensors"),
    ],
)
def test_a_bad_shard_name(refused, tmp_path, shard, cause):
    tiny_model().save_pretrained("m", max_shard_size="100KB")
    save_file({"x": torch.ones(1)}, "other.safetensors")
    index = tmp_path / "m/model.safetensors.index.json"
    name = shard.replace("ABSOLUTE", str(tmp_path / "other.safetensors"))
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {"x": name})
    refused("m", cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**12}, "claims 1,000,000,000,000"),
        ({"vocab_size": 10**12}, "config calls for"),
        ({"vocab_size": 10**30}, "makes no model"),
        ({"intermediate_size": 64}, "but the config says"),
        ({"num_hidden_layers": 3}, "lacks"),
        ({"hidden_size": "wide"}, "cannot use the config"),
    ],
)
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_config_that_disagrees(refused, tmp_path, changes, cause, is_foreign):
    strangers.write_gptq(tmp_path / "m") if is_foreign else tiny_model().save_pretrained("m")
    edit_json(tmp_path / "m/config.json", **changes)
    refused("m", cause, inspect_too=False)


def test_neither_pickles_nor_a_models_own_code_are_run(refused, run, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    refused("m", "code of its own", inspect_too=False)
    assert not (tmp_path / "ran").exists()
    shutil.copy(tiny_folder / "config.json", folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    refused("m", "never opens pickled weights")
    assert "is a pickle" in run("inspect", "m/pytorch_model.bin")[2]


@pytest.mark.parametrize(
    ("write", "part", "edit", "cause", "is_in_header"),
    [
        (strangers.write_gptq, "scales", lambda t: t[:, :-1], "scales should have shape", True),
        (strangers.write_gptq, "qzeros", lambda t: None, "qzeros is missing", True),
        (strangers.write_gptq, "qweight", lambda t: t[:-4], "the config does not say", True),
        (strangers.write_gptq, "g_idx", lambda t: t + 10**6, "g_idx does not put", False),
        (strangers.write_gptq, "scales", lambda t: t / 0, "NaN or infinite", False),
        (strangers.write_awq, "qzeros", lambda t: t.float(), "should be int32", True),
        (strangers.write_bitsandbytes, "weight.absmax", lambda t: t[:-1], "in blocks of 64", True),
        (strangers.write_block_fp8, "weight_scale_inv", lambda t: t[:1], "should have shape", True),
        (strangers.write_block_fp8, "weight_scale_inv", lambda t: None, "with no scales", False),
        (
            strangers.write_block_fp8,
            "weight",
            lambda t: (t.float() * torch.nan).to(t.dtype),
            "NaN",
            False,
        ),
        (
            lambda f: strangers.write_compressed_tensors(f, "W4A16"),
            "weight_shape",
            lambda t: t * 10**6,
            "rows",
            True,
        ),
        (
            lambda f: strangers.write_compressed_tensors(f, "W8A8"),
            "weight_scale",
            lambda t: t[:-1],
            "do not fit",
            True,
        ),
    ],
)
def test_parts_that_disagree(refused, tmp_path, write, part, edit, cause, is_in_header):
    write(tmp_path / "m")
    change(tmp_path / "m", f"{UP}.{part}", edit)
    refused("m", cause, is_in_header)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "compressed-tensors", "format": "lut-b"}, "lut-b"),
        ({"quant_method": "compressed-tensors", "config_groups": 5}, "damaged"),
        (None, "gptq's, which its config does not say"),
    ],
)
def test_other_types_are_refused_by_name(refused, tmp_path, settings, name):
    strangers.write_gptq(tmp_path / "m")
    edit_json(tmp_path / "m/config.json", quantization_config=settings)
    refused("m", name, inspect_too=False)


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        (Type.Q8_K, {}, "is Q8_K"),
        (Type.Q4_0, {"architecture": "mamba"}, "mamba"),
        (Type.Q4_0, {"block_count": 2**31}, "claims 2,147,483,648 layers"),
        (Type.Q4_0, {"feed_forward_length": 2**31}, "config calls for"),
        (Type.Q4_0, {"feed_forward_length": 128}, "but the config says"),
        (Type.Q4_0, {"attention.head_count": 0}, "head_count cannot be 0"),
    ],
)
def test_a_gguf_that_makes_no_model(refused, tmp_path, kind, keys, cause):
    strangers.write_gguf(tmp_path / "m.gguf", kind, **keys)
    refused("m.gguf", cause, inspect_too=False)


def test_a_damaged_gguf(refused, tmp_path):
    path = tmp_path / "m.gguf"
    strangers.write_gguf(path, Type.Q4_0)
    whole = path.read_bytes()
    array, tensor = (whole.index(key) + len(key) for key in (b"general.tags", b"token_embd.weight"))
    for at, layout, value, cause in [
        (0, "<I", 7, "does not start as"),
        (4, "<I", 4, "version 4"),
        (8, "<Q", 2**60, "tensors"),
        (16, "<Q", 2**60, "keys"),
        (24, "<Q", 2**60, "bytes in a string"),
        (array + 8, "<Q", 2**60, "items in arrays"),
        (array + 16, "<Q", 2**60, "array of strings"),
        (tensor, "<I", 2**31, "ends before"),
        (tensor + 4, "<Q", 2**63, "ends before token_embd"),
        (tensor + 4, "<Q", 33, "cannot have the sizes"),
        (tensor + 20, "<I", 999, "type number 999"),
        (tensor + 24, "<Q", 2**64 - 32, "ends before token_embd"),
        (tensor + 24, "<Q", 64, "overlap"),
    ]:
        damaged = bytearray(whole)
        struct.pack_into(layout, damaged, at, value)
        path.write_bytes(damaged)
        refused(path, cause)
    for length in 0, 30, tensor, len(whole) - 40:
        path.write_bytes(whole[:length])
        refused(path, "cannot read")


def test_any_damage_to_a_gguf_header_loads_or_is_refused(tmp_path):
    path, choices = tmp_path / "m.gguf", random.Random(0)
    strangers.write_gguf(path, Type.Q4_0)
    whole, refusals = path.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[choices.randrange(1200)] = choices.choice([0, 1, 6, 8, 9, 255])
        path.write_bytes(damaged)
        try:
            fb.load_model(path)
        except ValueError:
            refusals += 1
    assert refusals > 150
