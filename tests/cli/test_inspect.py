import json

import pytest
import strangers
import torch
from safetensors.torch import load_file, save_file
from strangers import Type
from support import run_python
from tiny import tiny_model

import fewbits as fb


@pytest.fixture
def inspect(run):
    def inspect(path):
        status, out, err = run("inspect", path, "--json", "--tensors")
        assert status == 0, err
        assert run("inspect", path, "--tensors")[0] == 0
        document = json.loads(out)
        return document, {tensor["name"]: tensor for tensor in document["tensors"]}

    return inspect


@pytest.mark.parametrize(
    ("write", "kind", "storage", "granularity", "where", "compute"),
    [
        (
            strangers.write_gptq,
            "gptq",
            "uint4",
            "g32",
            [".scales", ".qzeros"],
            "the runtime chooses",
        ),
        (strangers.write_awq, "awq", "uint4", "g32", [".scales", ".qzeros"], "the runtime chooses"),
        (
            strangers.write_bitsandbytes,
            "bitsandbytes",
            "nf4",
            "g64",
            [".absmax", ".quant_map"],
            "bfloat16",
        ),
        (
            strangers.write_block_fp8,
            "fp8",
            "float8_e4m3fn",
            "64x64",
            [".weight_scale_inv"],
            "float8_e4m3fn",
        ),
        (
            lambda folder: strangers.write_compressed_tensors(folder, "W8A8"),
            "compressed-tensors",
            "int8",
            "channel",
            [".weight_scale"],
            "int8",
        ),
    ],
)
def test_the_three_questions(inspect, tmp_path, write, kind, storage, granularity, where, compute):
    values, name = write(tmp_path), "model.layers.0.mlp.up_proj.weight"
    document, tensors = inspect(tmp_path)
    up, stored = tensors[name], load_file("model.safetensors")
    assert (document["kind"], up["role"], up["shape"]) == (kind, "weights", [*values[name].shape])
    assert (up["storage"], up["granularity"], up["compute"]) == (storage, granularity, compute)
    assert [part["where"] for part in up["scaling"]] == where
    own = sum(
        t.nbytes for key, t in stored.items() if "0.mlp.up_proj" in key and "g_idx" not in key
    )
    assert up["bits_per_weight"] == 8 * own / values[name].numel()
    assert document["bytes"] == sum(tensor.nbytes for tensor in stored.values())
    assert tensors["model.embed_tokens.weight"]["role"] == "embeddings"


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (strangers.write_gptq, "gptq"),
        (strangers.write_awq, "awq"),
        (strangers.write_bitsandbytes, "bitsandbytes"),
        (lambda folder: strangers.write_compressed_tensors(folder, "W4A16"), "compressed-tensors"),
    ],
)
def test_a_file_without_its_config(inspect, tmp_path, write, kind):
    write(tmp_path)
    with_config, _ = inspect("model.safetensors")
    (tmp_path / "config.json").unlink()
    alone, _ = inspect("model.safetensors")
    assert (alone["kind"], alone["bits_per_weight"]) == (kind, with_config["bits_per_weight"])


def test_ours_whole_and_in_shards(inspect, tmp_path):
    model = fb.quantize_model(
        tiny_model(), fb.Recipe("nf4", overrides={"*.up_proj": "int4:asym"}, kv_cache="int8")
    )
    model.save_pretrained("shards", max_shard_size="8KB")
    document, tensors = inspect("shards")
    assert document["elements"] == model.num_parameters()
    assert document["notes"] == ["Its KV cache is int8:g32."]
    query, up = (tensors[f"model.layers.0.{n}.weight"] for n in ("self_attn.q_proj", "mlp.up_proj"))
    assert (query["bits_per_weight"], query["compute"]) == (4.25, "int8:g32:fold")
    assert [part["kind"] for part in up["scaling"]] == ["scale", "zero point"]
    shards = [*tmp_path.glob("shards/*.safetensors")]
    assert sum(inspect(shard)[0]["bytes"] for shard in shards) == document["bytes"]


def test_gguf_of_types_that_cannot_be_loaded_too(inspect, tmp_path):
    for kind, bits in (Type.Q4_K, 4.5), (Type.Q8_K, 9.125):
        strangers.write_gguf(tmp_path / kind.name, kind)
        document, tensors = inspect(kind.name)
        assert tensors["blk.0.ffn_up.weight"]["bits_per_weight"] == bits
        assert kind.name in tensors["token_embd.weight"]["storage"]
    assert document["notes"] == ["fewbits cannot load Q8_K."]


def test_indices_and_masks_are_shown_as_such(inspect, run):
    name = "[red]\x1b[2J.weight"
    roles = {
        "embeddings.position_ids": (torch.arange(8)[None], "indices"),
        "keep": (torch.ones(4, 4).bool(), "masks"),
        "h.0.attn.bias": (torch.ones(1, 1, 4, 4), "masks"),
        "h.0.attn.c_attn.bias": (torch.ones(4), "norms and biases"),
        "state.0.exp_avg": (torch.ones(4, 4), "optimizer state"),
        "empty": (torch.ones(0, 4), "norms and biases"),
        name: (torch.ones(4, 4).to(torch.float8_e5m2), "weights"),
    }
    save_file({key: tensor for key, (tensor, _) in roles.items()}, "file")
    assert {key: t["role"] for key, t in inspect("file")[1].items()} == {
        k: v[1] for k, v in roles.items()
    }
    assert r"[red]\x1b[2J.weight" in run("inspect", "file", "--tensors")[1]


def test_it_loads_no_torch(tmp_path):
    strangers.write_bitsandbytes(tmp_path / "folder")
    strangers.write_gguf(tmp_path / "m.gguf", Type.Q4_0)
    code = """if True:
        import sys
        from fewbits.cli.main import main
        assert [main(["inspect", path]) for path in sys.argv[1:]] == [0, 0]
        print("loaded:", sorted({"torch", "transformers"} & sys.modules.keys()))
    """
    assert run_python(code, *tmp_path.iterdir()).stdout.endswith("loaded: []\n")
