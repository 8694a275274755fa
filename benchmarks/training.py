"""Measures training: loss by precision, the optimizer's step, saved activations and QLoRA."""

import argparse
import gc
import multiprocessing
import os
import runpy
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import peft
import torch
import transformers
from processes import peak, reset_peak
from timing import (
    against,
    describe_machine,
    print_header,
    print_row,
    require_close,
    smollm,
    time_interleaved,
    wikitext,
)
from torch.profiler import profile

import fewbits as fb

SMALL, MEDIUM = smollm("135M"), smollm("360M")
# The validation loss of each setting may differ from float32's by this many percent.
LOSS_TARGETS = {"bf16": 1, "fp16": 1, "int8 state": 1, "fp8": 2, "int8 saved activations": 2}


def compare_losses() -> None:
    """Trains the model of examples/precisions.py in each setting, and prints its final loss."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/precisions.py"))
    text = (wikitext("valid") + wikitext("test")).encode()
    steps, curves = 800, {}
    print_header("Setting", "Validation loss", "Above float32, %", "Target")
    for name, setting in example["SETTINGS"].items():
        curves[name] = example["train"](setting, text, steps)
        loss = curves[name][steps]
        excess = 100 * (loss / curves["float32"][steps] - 1)
        target = against(abs(excess), LOSS_TARGETS.get(name), at_most=True)
        print_row(name, f"{loss:.4f}", f"{excess:+.2f}", target)
    if path := os.environ.get("FEWBITS_PLOT"):
        example["plot"](curves, Path(path))


def compare_optimizers() -> None:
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
    print_header("AdamW", "A step, ms", "Time / fewbits' int8", "Target", "Bytes a parameter")
    for name, optimizer in optimizers.items():
        target = 1 if "fused" in name else 2 if "8 bits" in name else None
        size = ""
        if name.startswith("fewbits"):
            tensors = (t for state in optimizer.state.values() for t in state.values())
            per_parameter = sum(tensor.nbytes for tensor in tensors) / count
            limit = 2.1 if "int8" in name else None
            size = f"{per_parameter:.3f} {against(per_parameter, limit, at_most=True)}"
        ratio = times[name] / ours
        print_row(name, f"{1000 * times[name]:.1f}", f"{ratio:.2f}x", against(ratio, target), size)


def prose(name: str, *shape: int) -> torch.Tensor:
    """Returns token ids of WikiText-2 in the given shape, from the tokenizer of model `name`."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(wikitext()[:50_000], verbose=False)
    return torch.tensor(ids.input_ids[: shape[0] * shape[1]]).view(shape)


def compare_saved() -> None:
    """Prints the memory and the gradient's error for each format of saved activations."""
    model = fb.load_model(SMALL).train()
    ids = prose(SMALL, 2, 256)
    print_header("Saved activations", "MB", "Of float32's", "Target", "Error of the gradient")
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
        ratio = saved_bytes / float32_bytes
        target = against(ratio, 0.35 if format == "int8" else None, at_most=True)
        error = (gradient - exact).norm() / exact.norm()
        sizes = f"{saved_bytes / 1e6:.0f}", f"{ratio:.3f}"
        print_row(format or "float32", *sizes, target, f"{error:.1%}")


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
            MEDIUM, quantization_config=config, dtype=dtype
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


def compare_qlora(tokens: list[int]) -> None:
    """Times QLoRA against bitsandbytes, with a process for each so that peaks stay separate."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as scratch:
        recipe = fb.Recipe("nf4", embeddings="bf16", compute=None)
        fb.save_model(fb.quantize_model(fb.load_model(MEDIUM), recipe, "nearest"), f"{scratch}/m")
        for library in "fewbits", "bitsandbytes":
            for dtype in torch.float32, torch.bfloat16:
                pipes[library, dtype], child_end = context.Pipe()
                arguments = child_end, library, dtype, f"{scratch}/m"
                context.Process(target=_serve_qlora, args=arguments, daemon=True).start()
        print_header("Tokens", "Library", "Compute", "A step, s", "Peak, GB", "Speed", "Memory")
        for count in sorted(tokens):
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
    """Prints each run relative to bitsandbytes' fastest, with targets for fewbits' fastest."""
    times = {key: statistics.median(t for t, _, _ in steps[1:]) for key, steps in results.items()}
    peer, ours = (
        min((key for key in times if key[0] == library), key=times.get)
        for library in ("bitsandbytes", "fewbits")
    )
    for key, steps in results.items():
        (_, first_loss, _), (_, last_loss, peak_bytes) = steps[0], steps[-1]
        assert last_loss < first_loss, key
        assert abs(first_loss / results[peer][0][1] - 1) < 0.05, key
        speed, memory = times[peer] / times[key], peak_bytes / results[peer][-1][2]
        targets = (1.3, 1) if key == ours else (None, None)
        print_row(
            tokens, key[0], fb.as_dtype(key[1]), f"{times[key]:.2f}", f"{peak_bytes / 1e9:.2f}",
            f"{speed:.2f}x {against(speed, targets[0])}",
            f"{memory:.2f}x {against(memory, targets[1], at_most=True)}",
        )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["loss", "optimizer", "saved", "qlora"]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 512], help="in a QLoRA step")
    options = parser.parse_args()
    cases = compare_losses, compare_optimizers, compare_saved, lambda: compare_qlora(options.tokens)
    transformers.logging.disable_progress_bar()
    describe_machine()
    for name in options.cases:
        cases[names.index(name)]()
        print()


if __name__ == "__main__":
    main()
