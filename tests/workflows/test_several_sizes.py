"""Several sizes share one calibration, and each is what a command of its own would make."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

import fewbits as fb
from fewbits.checkpoints.documents import PLOT
from fewbits.evaluation.throughput import ThroughputTest, TimedRun
from fewbits.numeric.choices import EFFORTS
from fewbits.quantization import apply, gptq_layer, gptq_pass, sensitivity
from fewbits.quantization.distillation import Distilled
from fewbits.workflows import quantizing_cost, source_model
from fewbits.workflows.source_model import SourceModel

SIZES = "Q4_K_M", "Q6_K", "80KB"
GGUF = "--to", "gguf", "--base-model", "someone/tiny"


def counting(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, counter := mock.Mock(wraps=getattr(owner, name)))
    return counter


def same_weights(*paths):
    pairs = zip(*(fb.load_model(path).state_dict().values() for path in paths), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def test_sizes_share_the_work_and_equal_single_runs(quantize, monkeypatch):
    steps = (source_model, "self_calibration_batches"), (sensitivity, "_measure")
    counters = [counting(monkeypatch, *each) for each in (*steps, (gptq_pass, "LayerwiseRunner"))]
    document = quantize(*GGUF, "--size", "q4_k_m, Q6_K", "--size", "80kB", "--json")
    assert [counter.call_count for counter in counters] == [1, 1, 1]
    assert [x["output"] for x in document["sizes"]] == [f"out/tiny-{x}.gguf" for x in SIZES]
    assert 75_000 < Path("out/tiny-80KB.gguf").stat().st_size <= 80_000
    alone = quantize(*GGUF, "--size", "Q4_K_M", "--json", output="alone.gguf")
    assert same_weights("alone.gguf", "out/tiny-Q4_K_M.gguf")
    assert alone["kl"] == pytest.approx(document["sizes"][0]["kl"], rel=1e-4)
    card = Path(document["card"]).read_text()
    assert (card.count("| --- |"), card.count(f"]({PLOT})")) == (1, 1)
    assert all(f"[{size}](tiny-{size}.gguf)" in card for size in SIZES)
    Image.open(Path("out", PLOT)).verify()


@pytest.mark.exhaustive
def test_unpaired_text_and_little_memory_change_no_weight(quantize, monkeypatch):
    monkeypatch.setitem(EFFORTS, "normal", EFFORTS["normal"]._replace(tokens=(1024, 256)))
    Path("text.txt").write_text((Path(__file__).parents[2] / "LICENSE").read_text()[:1024])
    runs = counting(monkeypatch, gptq_pass, "LayerwiseRunner")
    options = "--size", "56kB,70kB", "--calibration", "text.txt"
    quantize(*options, output="together")
    monkeypatch.setattr(quantizing_cost, "memory_limit", lambda: 1000)
    monkeypatch.setattr(quantizing_cost, "_START", 0)
    monkeypatch.setattr(quantizing_cost, "tokens_in_a_batch", lambda _: 1)
    quantize(*options, output="apart")
    assert runs.call_count == 1 + 2
    for size in "56KB", "70KB":
        assert same_weights(f"together/{size}", f"apart/{size}")
        assert "fewbits generate . " in Path("apart", size, "README.md").read_text()


def test_the_same_command_resumes_after_a_size_was_saved(quantize, monkeypatch, tmp_path):
    real, options = SourceModel.quantized, (*GGUF, "--size", "Q4_K_M,Q6_K")

    def interrupted(*arguments):
        if Path("out").exists():
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(SourceModel, "quantized", interrupted), pytest.raises(AssertionError):
        quantize(*options)
    with pytest.raises(AssertionError, match="out exists"):
        quantize(*options, "--effort", "quick")
    rounded = counting(monkeypatch, gptq_layer, "quantize_with_feedback")
    assert "tiny-Q6_K.gguf" in quantize(*options)
    assert (rounded.call_count, [path.name for path in tmp_path.iterdir()]) == (0, ["out"])
    with pytest.raises(AssertionError, match="out exists"):
        quantize(*options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o out --size Q4_K_M,9kB", "that small, at 9KB"),
        ("-o out --size Q4_K_M,large", "'large' is not a size"),
        ("-o out --size Q4_K_M,q4_k", "Q4_K_M twice"),
        ("-o out.gguf --to gguf --size Q4_K_M,Q6_K", "name a folder"),
        ("-o model --size 80kB,90kB --overwrite", "holds a model"),
        ("-o out --base-model ../model", "an id on the hub"),
    ],
)
def test_a_mistake_is_found_before_calibrating(run, tiny_folder, monkeypatch, options, cause):
    monkeypatch.setattr(SourceModel, "calibration", None)
    Path("model").symlink_to(tiny_folder)
    status, _, err = run("quantize", tiny_folder, *options.split())
    assert (status, cause in err, err.count("\n")) == (1, True, 1), err
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_the_card_claims_no_timing_or_tuning_that_was_dropped(quantize, monkeypatch):
    monkeypatch.setattr(ThroughputTest, "run_in_bfloat16", lambda *_: TimedRun())
    losses = Distilled(before=1.0, after=1.0), Distilled(before=1.0, after=0.5)
    monkeypatch.setattr(apply, "distill", mock.Mock(side_effect=losses))
    quantize("--size", "100kB,120kB", "--effort", "quick", "--distill")
    undone, tuned = (Path("out", size, "README.md").read_text() for size in ("100KB", "120KB"))
    assert ("then tuned" in undone, "then tuned" in tuned) == (False, True)
    assert "timed in torch, in float32." in tuned


def test_a_folder_is_not_taken_for_a_model_or_a_file(quantize, run):
    quantize("--size", "90kB,100kB", "--method", "nearest")
    for command in ("inspect", "out"), ("generate", "out", "Hi"):
        assert run(*command)[2].endswith("give out/100KB\n")
    status, _, err = run("convert", "out/90KB", "--to", "gguf", "-o", "new/")
    assert (status, "new/model.gguf" in err, Path("new").exists()) == (1, True, False)
