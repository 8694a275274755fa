"""Trains a small transformer from scratch in each precision, and plots the loss curves.

python examples/precisions.py some-text.txt --plot curves.png
"""

import argparse
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator
from transformers import LlamaConfig, LlamaForCausalLM

import fewbits as fb

CONTEXT, BATCH, LEARNING_RATE = 64, 16, 2e-3


@dataclass(frozen=True)
class Setting:
    """The types that one training run uses."""

    types: dict[str, object] = field(default_factory=dict)  # keyword arguments for `prepare`
    state: str | None = None  # the dtype of AdamW's moments, or None for torch's own AdamW
    parameters: torch.dtype = torch.float32


SETTINGS = {
    "float32": Setting(),
    "tf32": Setting({"compute": "tf32"}),
    "bf16": Setting({"compute": "bf16"}),
    "fp16": Setting({"compute": "fp16"}),
    "fp8": Setting({"compute": "fp8"}),
    "int8 state": Setting(state="int8"),
    "fp8 state": Setting(state="fp8"),
    "int8 saved activations": Setting({"saved_activations": "int8"}),
    "bf16 parameters": Setting(state="bf16", parameters=torch.bfloat16),
    # The controls show the loss without stochastic rounding, and without scales.
    "control: bf16 parameters, to nearest": Setting(parameters=torch.bfloat16),
    "control: fp8, unscaled": Setting({"compute": "fp8:none"}),
}


def new_model() -> torch.nn.Module:
    """Returns a tiny Llama over bytes, with the same initial weights every time."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))


def loss_on(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def train(setting: Setting, text: bytes, steps: int) -> dict[int, float]:
    """Trains a new model, and returns its validation loss by step, at about ten of the steps.

    The last twentieth of the text is held out for validation.
    """
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    cut = len(data) * 19 // 20
    windows = data[:cut].unfold(0, CONTEXT + 1, 1)
    held_out = data[cut:].unfold(0, CONTEXT + 1, CONTEXT)[:256]

    model = fb.training.prepare(new_model().to(setting.parameters), **setting.types)
    if setting.state:
        optimizer = fb.training.AdamW(model.parameters(), LEARNING_RATE, state=setting.state)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    # The learning rate warms up for 30 steps, and then decays along a cosine.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    # Only float16 has so little range that its gradients need loss scaling.
    scaler = torch.amp.GradScaler("cpu", enabled=setting.types.get("compute") == "fp16")

    generator = torch.Generator().manual_seed(1)
    curve = {}
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        scaler.scale(loss_on(model, batch)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        if step % max(1, steps // 10) == 0 or step == steps:
            with torch.no_grad():
                curve[step] = float(loss_on(model, held_out))
    return curve


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    """Plots the loss curves, and beside them their distance from the first curve."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    baseline_name, baseline = next(iter(curves.items()))
    for name, curve in curves.items():
        style = "k:" if "unscaled" in name else "k--" if name.startswith("control") else "-"
        absolute.plot(curve.keys(), curve.values(), style, label=name)
        relative.plot(curve.keys(), [100 * (curve[s] / baseline[s] - 1) for s in curve], style)
    absolute.set(xlabel="Step", ylabel="Validation loss, nats a byte")
    relative.set(xlabel="Step", ylabel=f"Above {baseline_name}, %")
    relative.set_yscale("symlog", linthresh=2)
    relative.yaxis.set_major_formatter("{x:g}")
    relative.yaxis.set_major_locator(FixedLocator([-2, -1, 0, 1, 2, 5, 10, 20, 50, 100]))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


def main(settings: dict[str, Setting], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a file with a few hundred kB of text")
    parser.add_argument("--plot", type=Path, default=Path("precisions.png"))
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--only", nargs="+", choices=settings, default=[*settings], metavar="NAME")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig").encode()
    if len(text) < 40 * CONTEXT or options.steps < 1:
        parser.error(f"it takes at least {40 * CONTEXT} bytes of text, and one step")
    if options.plot.exists():
        parser.error(f"{options.plot} exists; choose another --plot")
    curves = {}
    for name in options.only:
        curves[name] = train(settings[name], text, options.steps)
        print(f"{curves[name][options.steps]:.4f}  {name}", flush=True)
    plot(curves, options.plot)


if __name__ == "__main__":
    main(SETTINGS, __doc__)
