"""Measures training: loss by precision, the optimizer's step, saved activations and QLoRA."""

import gc
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import ModuleType
from unittest import mock

import peft
import torch
import transformers
from models import HUB_IDS, MEDIUM, SMALL
from processes import peak, reset_peak
from tables import print_header, print_row, ratio
from texts import wikitext
from timing import require_close, time_interleaved
from torch.profiler import profile

import fewbits as fb

_ROOT = Path(__file__).parents[1]


@torch.enable_grad()
def _losses(script: str) -> dict[str, dict[int, float]]:
    """Trains the examples' model in each of a script's settings, and prints its final loss."""
    text = (wikitext("valid") + wikitext("test")).encode()
    steps, curves = 800, {}
    print_header("Setting", "Validation loss", "Above float32, %")
    for name, setting in _example(script).SETTINGS.items():
        curves[name] = _example("precisions").train(setting, text, steps)
        loss = curves[name][steps]
        excess = 100 * (loss / curves["float32"][steps] - 1)
        print_row(name, f"{loss:.4f}", f"{excess:+.2f}")
    return curves


def _example(name: str) -> ModuleType:
    with mock.patch.object(sys, "path", [*sys.path, str(_ROOT / "examples")]):
        return importlib.import_module(name)


def compare_losses(keep: Path) -> None:
    _losses("precisions")


def compare_recipes(keep: Path) -> None:
    _example("precisions").plot(_losses("four_bit_training"), _ROOT / "docs/four-bit-training.png")


def compare_optimizers(keep: Path) -> None:
    """Times an AdamW step against torch, bitsandbytes and torchao."""
    import bitsandbytes
    import torchao.optim

    makers = {
        "torch, fused, float32": lambda p: torch.optim.AdamW(p, fused=True),
        "bitsandbytes, 8 bits": bitsandbytes.optim.AdamW8bit,
        "torchao, 8 bits": torchao.optim.AdamW8bit,
        **{
            f"fewbits, {state}": lambda p, state=state: fb.training.AdamW(p, state=state)
            for state in ("int8", "fp8", "bf16", "float32")
        },
    }
    start = [torch.randn(2048, 2048) / 50 for _ in range(12)]
    gradients = [torch.randn_like(p) / 1000 for p in start]
    optimizers, changes = {}, {}
    for name, make in makers.items():
        parameters = [torch.nn.Parameter(p.clone()) for p in start]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizers[name] = make(parameters)
        for _ in range(3):
            optimizers[name].step()
        changes[name] = parameters[0].detach() - start[0]
        require_close(changes[name], changes["torch, fused, float32"], 0.15, name)
    times = time_interleaved({name: each.step for name, each in optimizers.items()}, 10)
    ours, count = times["fewbits, int8"], sum(p.numel() for p in start)
    print_header("AdamW", "A step, ms", "Speed of fewbits' int8", "Bytes a parameter")
    for name, optimizer in optimizers.items():
        size = ""
        if name.startswith("fewbits"):
            tensors = (t for state in optimizer.state.values() for t in state.values())
            size = f"{sum(tensor.nbytes for tensor in tensors) / count:.3f}"
        speed = "" if size else ratio(times[name], ours)
        print_row(name, f"{1000 * times[name]:.1f}", speed, size)


def prose(name: str, *shape: int) -> torch.Tensor:
    """Returns token ids of WikiText-2 in the given shape, from the tokenizer of model `name`."""
    ids = transformers.AutoTokenizer.from_pretrained(HUB_IDS[name])(
        wikitext()[:50_000], verbose=False
    )
    return torch.tensor(ids.input_ids[: shape[0] * shape[1]]).view(shape)


@torch.enable_grad()
def compare_saved(keep: Path) -> None:
    """Prints the memory and the gradient's error for each format of saved activations."""
    model = fb.load_model(HUB_IDS[SMALL]).train()
    ids = prose(SMALL, 2, 256)
    print_header("Saved activations", "MB", "Of float32's", "Error of the gradient")
    for format in None, "bf16", "int8", "fp8":
        fb.training.prepare(model, saved_activations=format).zero_grad()
        with profile(profile_memory=True) as run:
            loss = model(ids, labels=ids, use_cache=False).loss
            gc.collect()
        saved_bytes = sum(event.self_cpu_memory_usage for event in run.events())
        loss.backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
        if format is None:
            float32_bytes, exact = saved_bytes, gradient
        error = (gradient - exact).norm() / exact.norm()
        sizes = f"{saved_bytes / 1e6:.0f}", f"{saved_bytes / float32_bytes:.3f}"
        print_row(format or "float32", *sizes, f"{error:.1%}")


def _serve_qlora(pipe, library: str, dtype: torch.dtype, folder: str) -> None:
    """Takes a QLoRA step for each batch from `pipe`, and replies with seconds, loss and peak."""
    # Both sides import this, so that the same libraries count toward their memory.
    import bitsandbytes  # noqa: F401

    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    if library == "fewbits":
        base = fb.load_model(folder).to(dtype)
    else:
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        base = transformers.AutoModelForCausalLM.from_pretrained(
            HUB_IDS[MEDIUM], quantization_config=config, dtype=dtype
        )
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = (fb.training.AdamW if library == "fewbits" else torch.optim.AdamW)(trained, 1e-3)
    gc.collect()
    reset_peak()  # The peak while loading does not count.
    while (batch := pipe.recv()) is not None:
        ids, start = torch.tensor(batch), time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((time.perf_counter() - start, loss.item(), peak()))


def compare_qlora(keep: Path) -> None:
    """Times QLoRA against bitsandbytes, with a process for each so that peaks stay separate."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as scratch:
        recipe = fb.Recipe("nf4", embeddings="bf16", compute=None)
        fb.save_model(
            fb.quantize_model(fb.load_model(HUB_IDS[MEDIUM]), recipe, "nearest"), f"{scratch}/m"
        )
        for library in "fewbits", "bitsandbytes":
            for dtype in torch.float32, torch.bfloat16:
                pipes[library, dtype], child_end = context.Pipe()
                arguments = child_end, library, dtype, f"{scratch}/m"
                context.Process(target=_serve_qlora, args=arguments, daemon=True).start()
        print_header("Tokens", "Compute", "A step, s", "Speed", "Peak, GB", "Memory")
        for count in 128, 512:
            batch, results = prose(MEDIUM, 1, count).tolist(), {key: [] for key in pipes}
            for _ in range(4):
                for key, pipe in pipes.items():
                    time.sleep(0.2)  # This lets the previous process's threads stop spinning.
                    pipe.send(batch)
                    results[key].append(pipe.recv())
            _print_qlora(count, results)
        for pipe in pipes.values():
            pipe.send(None)


def _print_qlora(tokens: int, results: dict) -> None:
    """Prints a row for each compute type. A pair of figures is ours, and then bitsandbytes'."""
    for dtype in torch.float32, torch.bfloat16:
        runs = [results[library, dtype] for library in ("fewbits", "bitsandbytes")]
        for steps in runs:
            (_, first_loss, _), (_, last_loss, _) = steps[0], steps[-1]
            assert last_loss < first_loss
            assert abs(first_loss / runs[1][0][1] - 1) < 0.05
        times = [statistics.median(seconds for seconds, _, _ in steps[1:]) for steps in runs]
        peaks = [steps[-1][2] / 1e9 for steps in runs]
        print_row(
            *(tokens, fb.as_dtype(dtype)),
            *("{:.2f}, {:.2f}".format(*times), ratio(times[1], times[0])),
            *("{:.2f}, {:.2f}".format(*peaks), ratio(*peaks, lower_is_better=True)),
        )
