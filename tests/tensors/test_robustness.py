"""Threads, forks, interrupts, full disks, no network, and input past the limits."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fuzz
import pytest
import torch
from random_calls import call_at_random
from support import run_python
from tiny import logits, tiny_model, token_ids

import fewbits as fb
from fewbits.utils import limits


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_a_little_fuzzing(parser):
    is_quick = parser in ("formats", "recipes", "budgets", "corpora", "tensors")
    # In "foreign", 496 makes a dtype an empty object. In "models", 785 hits head counts.
    seeds = range(600) if is_quick else [*range(40), 496, 785]
    assert fuzz.findings(parser, seeds) == {}


def test_a_few_random_calls():
    for seed in range(150):
        call_at_random(seed)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_several_python_threads_share_a_model_and_a_weight(two_threads):
    model, w = fb.quantize_model(tiny_model(), fb.Recipe(kv_cache="int8")), torch.randn(300, 256)
    prompts, x = token_ids(12, 9), torch.randn(12, 5, 256)

    def work(model, q, index):
        return fb.generate(model, prompts[index], 12), fb.linear(x[index], q, compute="int8")

    q = fb.quantize(w, "int4")  # The threads race to tile it.
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda index: work(model, q, index), range(12))]
    torch.testing.assert_close(results, [work(model, q, i) for i in range(12)], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_forked_dataloader_workers(two_threads):
    model, x = fb.quantize_model(tiny_model()), torch.randn(4, 200, 512)

    def collate(indices):
        return fb.quantize(x[indices[0]], "nf4"), logits(model)

    expected = [collate([index]) for index in range(4)]  # This starts OpenMP's threads.
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(range(4), collate_fn=collate, **options)
    for (q, out), (wanted_q, wanted) in zip(loader, expected, strict=True):
        assert torch.equal(q.codes(), wanted_q.codes())
        torch.testing.assert_close(out, wanted)


_SAVING = """if True:
    import os, resource, shutil, signal, sys
    from fewbits.cli.main import main

    how, source, *outputs = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if how == "full":  # a write past this size fails, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:  # The tokenizer's files are copied after the weights are written.
        shutil.copyfile = lambda *_: os.kill(os.getpid(), getattr(signal, how))
    for kind, output in (each.split("=") for each in outputs):
        print(main(["convert", source, "--to", kind, "-o", output, "--overwrite"]), flush=True)
"""


def contents(path):
    files = [path] if path.is_file() else sorted(path.iterdir())
    return [(file.name, file.read_bytes()) for file in files]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL", "full"])
def test_a_save_that_is_cut_short_leaves_the_earlier_one(how, run, tiny_folder, tmp_path):
    for name, format in ("source", "int8"), ("old", "int4"):
        fb.save_model(fb.quantize_model(fb.load_model(tiny_folder), format), name)
    assert run("convert", "old", "--to", "gguf", "-o", "old.gguf")[0] == 0
    before = contents(tmp_path / "old"), contents(tmp_path / "old.gguf")
    outputs = ["fewbits=old", "float=new"]
    if how == "full":
        outputs.append("gguf=old.gguf")
    done = run_python(_SAVING, how, "source", *outputs)
    assert (contents(tmp_path / "old"), contents(tmp_path / "old.gguf")) == before
    assert "Traceback" not in done.stderr
    left = {path.name for path in tmp_path.iterdir()} - {"source", "old", "old.gguf"}
    if how == "SIGKILL":
        assert done.returncode == -signal.SIGKILL
        with pytest.raises(FileNotFoundError, match=r"no config\.json"):
            fb.load_model(*left)
    else:
        assert (done.stdout.split(), left) == (
            ["1" if how == "full" else "130"] * len(outputs),
            set(),
        )


@pytest.mark.slow
def test_a_full_disk_under_save_tensors_is_an_os_error(tmp_path):
    script = """if True:
        import resource, sys, torch, fewbits as fb
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        fb.save_tensors({"x": torch.ones(999)}, sys.argv[1])
    """
    assert "OSError: cannot write" in run_python(script, tmp_path / "x").stderr
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_a_cached_model_needs_no_network(tiny_folder, tmp_path):
    cached, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    shutil.copytree(tiny_folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with socket.socket() as deaf:  # It never listens, so it refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path / "hub")}
        quick = "--method=nearest", "--max-tokens=99"
        save = """
import sys, transformers, fewbits as fb
model = transformers.AutoModelForCausalLM.from_pretrained("someone/tiny", local_files_only=True)
fb.save_model(fb.quantize_model(model), sys.argv[1])
"""

        def python(*arguments):
            command = [sys.executable, *map(str, arguments)]
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, timeout=60, check=False
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        for name, *options in ["quantize", "-o", tmp_path / "out", *quick], ["inspect"]:
            printed = python("-m", "fewbits", name, "someone/tiny", *options, "--json")
            assert json.loads(printed)["bytes"] > 0
        python("-c", save, tmp_path / "saved")
    assert (tmp_path / "saved/tokenizer.json").is_file()


def test_input_past_a_limit_is_refused(run, tiny_folder, tmp_path, monkeypatch):
    def refusal(*arguments):
        status, _, err = run(*arguments)
        assert status == 1
        return err

    (tmp_path / "long.toml").write_text("#" * (limits.RECIPE_CHARACTERS + 1))
    assert "over 4,000,000" in refusal("estimate", tiny_folder, "--recipe", "long.toml")
    with pytest.raises(ValueError, match="50,001 overrides"):
        fb.Recipe(overrides=dict.fromkeys(map(str, range(limits.OVERRIDES + 1))))
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", 100_000_001) + b"{}")
    assert "header too large" in refusal("inspect", "x.safetensors")
    monkeypatch.setattr(limits, "TENSORS", 5)
    assert "at most 5" in refusal("inspect", tiny_folder)
    with pytest.raises(ValueError, match="at most 5"):
        fb.load_tensors(tiny_folder / "model.safetensors")


def test_a_deeply_nested_recipe_is_refused(tmp_path):
    (tmp_path / "deep.toml").write_text("weights = " + "[" * 3000)
    with pytest.raises(ValueError, match=r"deep\.toml"):
        fb.Recipe.load(tmp_path / "deep.toml")


def test_a_saved_recipe_of_the_wrong_types_is_refused(tmp_path):
    fb.save_model(fb.quantize_model(tiny_model()), tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_text())
    config["quantization_config"]["recipe"]["kv_cache"] = 3
    (tmp_path / "m/config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"the config of .*kv_cache"):
        fb.load_model(tmp_path / "m")
