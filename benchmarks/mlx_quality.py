"""Compares our MLX folder with those of mlx-lm's own quantizers, running all of them in mlx-lm.

MLX's packed kernels take over a minute for each window on a CPU. So for the three texts, mlx-lm
decodes the weights and computes in float32. The last column runs one window as a user would.
MLX's wheel for Linux has the reference BLAS, and preloading OpenBLAS makes this far quicker.
"""

from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from sys import stderr
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import texts
import torch
from mlx_lm.quant import awq, dynamic_quant, gptq
from mlx_lm.utils import dequantize_model, load_model, quantize_model, save
from model_files import TEXTS, ModelFiles, Score
from models import SMALL
from speeds import after_first, divergence
from tables import print_header, print_row, ratio

from fewbits.checkpoints.sources import weight_bytes

Config = dict[str, Any]


def _default(model: Any, config: Config, _: mx.array) -> Config:
    model.set_dtype(mx.bfloat16)
    return quantize_model(model, config, None, None)[1]


def _gptq(model: Any, config: Config, data: mx.array) -> Config:
    return config | {"quantization": gptq.gptq_quantize(model, data, 4, 64, 6, 64, 1)[1]}


def _awq(model: Any, config: Config, data: mx.array) -> Config:
    awq.awq_quantize(model, data, awq.AWQ_MODEL_CONFIGS[config["model_type"]], bits=4)
    return awq.update_config(model, config)


def _dynamic(model: Any, config: Config, data: mx.array) -> Config:
    formats = 4, 64, 5, 64
    measured = dict(dynamic_quant.estimate_sensitivities(model, data, *formats, batch_size=1))
    model.set_dtype(mx.bfloat16)  # The size that it aims at counts the scales.
    least = dynamic_quant.estimate_threshold(model, measured, 5.0, *formats)

    def choose(path: str, _: Any) -> Config:
        return {"bits": 5 if measured[path] > least else 4, "group_size": 64}

    return quantize_model(model, config, 64, 4, quant_predicate=choose)[1]


# Each has its command's default formats, and this many windows of WikiText-2 to calibrate on.
# DWQ trains through the packed kernels, which on a CPU would take days for its two million tokens.
_METHODS = {
    "default": (_default, 0),
    "dynamic": (_dynamic, 4),
    "GPTQ": (_gptq, 16),
    "AWQ": (_awq, 2),
}


def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(model(mx.array(ids.numpy()))[0].astype(mx.float32)))


class MlxFiles(ModelFiles):
    """Makes mlx-lm's folders too, and scores every folder in mlx-lm."""

    def by_mlx_lm(self, name: str) -> Path:
        """Returns the folder that one of mlx-lm's methods makes. It calibrates in float32."""
        method, windows = _METHODS[name]

        def write(path: Path) -> None:
            model, tokenizer, config = mlx_lm.load(self.hub_id, return_config=True)
            model.set_dtype(mx.float32)
            data = mx.array(texts.prose(self.tokenizer, "valid", windows or 1).numpy())
            with redirect_stdout(stderr):
                config = method(model, config, data)
                model.set_dtype(mx.bfloat16)
                save(path, self.hub_id, model, tokenizer, config)

        return self._file(f"theirs/mlx-{name}", write)

    def _score_folder(self, path: Path) -> Score:
        model = load_model(path)[0]
        model.set_dtype(mx.float32)
        return Score(weight_bytes(path), self._losses(partial(_logits, dequantize_model(model))))

    def as_it_runs(self, path: Path) -> float:
        """Returns the KL on the first window of prose, through the packed kernels."""

        def measure() -> float:
            pair = self.reference("prose", 0), _logits(load_model(path)[0], self.ids("prose", 0))
            return divergence(*map(after_first, pair))

        return self._json(f"scores/packed-{path.name}-{path.stat().st_mtime_ns}", measure)


def main(keep: Path) -> None:
    files = MlxFiles(keep, SMALL)
    losses = (f"KL, {text}" for text in TEXTS)
    print_header("Folder", "Calibration", "MB", *losses, "KL as it runs, one window")
    size, usual = files.score(folder := files.by_mlx_lm("default"))
    usual.append(files.as_it_runs(folder))
    print_row("mlx-lm's default", "none", f"{size / 1e6:.1f}", *(f"{x:.4f}" for x in usual))

    def print_beside(label: str, calibration: str, folder: Path, *more: float) -> None:
        size, losses = files.score(folder)
        pairs = zip([*losses, *more], usual, strict=False)
        cells = [f"{a:.4f}: {ratio(a, b, lower_is_better=True)}" for a, b in pairs]
        print_row(label, calibration, f"{size / 1e6:.1f}", *cells, *[""] * (not more))

    ours = files.ours("--to mlx", calibrated=False)
    print_beside("ours", "its own text", ours, files.as_it_runs(ours))
    for name, (_, windows) in [*_METHODS.items()][1:]:
        print_beside(f"mlx-lm's {name}", f"{windows * texts.WINDOW} tokens", files.by_mlx_lm(name))
