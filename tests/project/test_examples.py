import runpy
import sys
from pathlib import Path

import pytest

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
