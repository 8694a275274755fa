"""`--like` on files that llama.cpp's converter and quantizer made, run again by llama.cpp.

`make like` runs this. FEWBITS_LLAMA_CPP names the folder of llama.cpp's source.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from support import relative_error
from tiny import logits, tiny_model, trained_tokenizer

import fewbits as fb

WIDE = {"vocab_size": 600, "hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.04}
ALL_HEADS = {"num_key_value_heads": 4}  # llama.cpp has no grouped queries in some architectures.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
# Each architecture's settings, and the ends of the names of the tensors that have to be kept.
TINY = {
    "stablelm": ({"use_qkv_bias": True}, ()),
    "falcon": ({"new_decoder_architecture": True, "num_kv_heads": 2}, ()),
    "phi": (ALL_HEADS | {"intermediate_size": 1024}, ()),
    "starcoder2": ({}, ()),
    "olmoe": (EXPERTS | ALL_HEADS, ()),
    "bloom": ({}, ()),
    "cohere": ({}, ()),
    "gpt_bigcode": ({"n_inner": 1024}, ()),
    "nemotron": ({}, ()),
    "qwen2_moe": (EXPERTS | {"shared_expert_intermediate_size": 256}, ()),
    "mamba": ({"time_step_rank": 32}, ("ssm_a",)),
    "deepseek_v3": (
        {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"kv_lora_rank": 256, "q_lora_rank": 256, "num_key_value_heads": 4, "v_head_dim": 32}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "moe_intermediate_size": 256}
        | {"num_experts_per_tok": 4, "num_nextn_predict_layers": 0},
        (),
    ),
}
FILE_TYPES = ["Q8_0", "Q6_K", "Q5_1", "Q4_K_M", "IQ4_XS", "Q3_K_S", "IQ3_XXS", "IQ2_XXS", "IQ1_S"]
REAL = ["EleutherAI/pythia-160m", "openai-community/gpt2"]


def convert(*folders):
    script = Path(__file__).with_name("convert_with_llama_cpp.py")
    command = [sys.executable, script, os.environ["FEWBITS_LLAMA_CPP"], *folders]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with each tiny model, and beside it the converter's file."""
    folder, tokenizer = tmp_path_factory.mktemp("like"), trained_tokenizer("gpt-2")
    for kind, (changes, _) in TINY.items():
        model = tiny_model(kind, **WIDE | changes)
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.data += torch.randn_like(vector) / 10
        model.bfloat16().save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)
    convert(*(folder / kind for kind in TINY))
    return folder


def their_quantized(wide, file_type):
    """Runs llama.cpp's quantizer, with an uneven importance matrix, which the IQ types need."""
    if file_type == "F16":
        return wide
    path, random = wide.with_suffix(f".{file_type}.gguf"), np.random.default_rng(0)
    importance = {
        t.name.encode(): random.lognormal(0, 2, int(t.shape[0] * t.shape[2:].prod())).astype("f")
        for t in gguf.GGUFReader(wide).tensors
        if t.name.startswith("blk.")
    }
    floats = ctypes.POINTER(ctypes.c_float)
    entries = [(name, x.ctypes.data_as(floats), len(x)) for name, x in importance.items()]
    options = llama_cpp.llama_model_quantize_default_params()
    options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{file_type}"], 1
    assert not llama_cpp.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(options))
    return path


def their_logits(path, ids):
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    peer = llama_cpp.Llama(str(path), n_ctx=128, logits_all=True, verbose=False, **threads)
    peer.eval(ids[0].tolist())
    return torch.tensor(np.array(peer.scores[: ids.shape[1]]))


def stored(path):
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("file_type", ["F16", "Q2_K"])
@pytest.mark.parametrize("kind", TINY)
def test_llama_cpp_computes_our_model(quantize, models, kind, file_type):
    like = their_quantized(models / f"{kind}.gguf", file_type)
    options = "--weights", "int4:g32", "--method", "nearest", "--json", "--context", 64
    report = quantize("--like", like, *options, source=models / kind, output="ours.gguf")
    assert {each["name"].split(".")[-1] for each in report["kept"]} == {*TINY[kind][1]}
    floats = [entry["example"] for entry in report["wide"] if "rows" in entry["reason"]]
    assert all("kv_b_proj" in name for name in floats)

    overrides = report["recipe"].get("overrides", {})
    recipe = fb.Recipe("int4:g32", compute=None, overrides=overrides)
    original, ids = fb.load_model(models / kind), torch.randint(500, (1, 40))
    before = logits(original, ids)[0]
    after = logits(fb.quantize_model(original, recipe, "nearest"), ids)[0]
    # llama.cpp differs a little even on its own file, and rounds activations for ours.
    usual = relative_error(their_logits(models / f"{kind}.gguf", ids), before)
    error = relative_error(their_logits("ours.gguf", ids), after)
    change = relative_error(before, after)
    print(f"{kind}: {error:.4f}; {usual:.4f} on their own file; quantizing gives {change:.4f}")
    assert error < usual + change / 6


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_every_type_gives_the_same_file_and_shows_another_model(run, models, file_type):
    wide = models / "falcon.gguf"
    like = their_quantized(wide, file_type)
    for name, each in ("wide.gguf", wide), ("narrow.gguf", like):
        assert run("convert", models / "falcon", "--like", each, "-o", name)[0] == 0
    assert stored("narrow.gguf") == stored("wide.gguf")

    other = fb.load_model(models / "falcon")
    for matrix in (p for p in other.parameters() if p.ndim == 2):
        torch.nn.init.normal_(matrix, std=0.04)
    other.save_pretrained("other")
    status, _, err = run("convert", "other", "--like", like, "-o", "other.gguf")
    assert status
    assert "not a GGUF of this model" in err


@pytest.mark.parametrize("name", REAL)
def test_a_real_model(run, tmp_path, name):
    """Trained rows resemble one another, which is what makes a coarse file hard to match."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), fb.load_model(name)
    model.save_pretrained("real")  # The converter fails on the masks in GPT-2's own file.
    tokenizer.save_pretrained("real")
    convert(tmp_path / "real")
    fb.save_model(fb.quantize_model(model, "int8:g32", "nearest"), "ours")
    for file_type in "F16", "Q2_K":
        like = their_quantized(tmp_path / "real.gguf", file_type)
        status, out, err = run(
            "convert", "ours", "--like", like, "-o", f"{file_type}.gguf", "--json"
        )
        assert status == 0, err
        assert json.loads(out)["kept"] == []
    assert stored("Q2_K.gguf") == stored("F16.gguf")
    text = "The capital of France is Paris, and the capital of Italy is Rome. Both are old cities."
    ids = tokenizer(text, return_tensors="pt").input_ids
    exact = logits(fb.load_model(name), ids)[0].log_softmax(-1)

    def kl(path):
        return float(
            (exact.exp() * (exact - their_logits(path, ids).log_softmax(-1))).sum(-1).mean()
        )

    ours, theirs = kl("Q2_K.gguf"), kl(their_quantized(tmp_path / "real.gguf", "Q8_0"))
    print(f"{name}: KL {ours:.4f} in int8, and {theirs:.4f} in their own Q8_0")
    assert ours < 2 * theirs
