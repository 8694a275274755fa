import runpy
import sys
from pathlib import Path

import pytest
from embedders import classic, save_bert
from served import KEY, served
from tiny import save_tiny_model

import fewbits as fb

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "src/fewbits/cli/mixed_text.txt"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("is_quantized", [False, True])
def test_qlora(example, quantize, tiny_folder, tmp_path, is_quantized):
    if is_quantized:
        quantize("--method", "search", output="small")
    options = "--model", "small" if is_quantized else tiny_folder, "--steps", 20, "--context", 64
    lines = example("qlora.py", TEXT, "-o", tmp_path / "out", *options)
    before, after, merged = (float(line.split()[-1]) for line in lines if "Held-out" in line)
    assert after < before - 0.1
    assert merged == pytest.approx(after, abs=0.02)
    quantize("--to", "gguf", "--method", "search", source="out/merged", output="tuned.gguf")
    assert isinstance(fb.load_model("tuned.gguf").lm_head.weight, fb.Tensor)


@pytest.mark.filterwarnings("ignore:.*emulated exactly")
def test_precisions(example, tmp_path):
    lines = example("precisions.py", TEXT, "--steps", 6, "--plot", tmp_path / "curves.png")
    losses = [float(line.split()[0]) for line in lines if "control" not in line]
    assert losses == [pytest.approx(losses[0], rel=0.01)] * 9
    assert losses[0] < 5.3  # 5.55 is a guess
    assert (tmp_path / "curves.png").stat().st_size > 10_000


@pytest.mark.filterwarnings("ignore:.*emulated exactly")
def test_four_bit_training(example, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    options = "--steps", 3, "--plot", tmp_path / "curves.png"
    names = "float32", "mxfp4 recipe", "nvfp4 recipe"
    exact, *others = (
        float(x.split()[0])
        for x in example("four_bit_training.py", TEXT, *options, "--only", *names)
    )
    assert others == [pytest.approx(exact, rel=0.01)] * 2
    assert exact not in others


def test_rag(example, tmp_path, monkeypatch):
    save_tiny_model(chat := tmp_path / "chat")
    (notes := tmp_path / "notes.txt").write_text("The cat is far. " * 9, "utf-8-sig")
    monkeypatch.setenv("FEWBITS_API_KEY", KEY)
    with served(chat, save_bert(tmp_path / "embedder"), classic(tmp_path / "reranker")) as server:
        lines = example(
            "rag.py", "How?", notes, "--url", f"{server.url}/v1", "--words", 4, "--passages", 2
        )
    first, second = (float(line.split()[0]) for line in lines[:2])
    assert (first >= second, " notes.txt: " in lines[0], lines[2], len(lines) > 3) == (
        True,
        True,
        "",
        True,
    )
