"""Checks the activation memory from `fewbits estimate`, and times `fewbits inspect`."""

import json
import os
import statistics
import struct
import tempfile
import time
from pathlib import Path

from models import GPT2, HUB_IDS, SMALL
from processes import python, python_without_memory_reuse
from tables import print_header, print_row

# Each case has a model, a context length, a batch size and options for `fewbits estimate`.
CASES = [
    (SMALL, 4096, 1, "--kv-cache int8"),
    (SMALL, 512, 8, ""),
    (SMALL, 2048, 1, "--weights none --embeddings none"),
    (GPT2, 1024, 2, ""),
    (SMALL, 512, 2, "--train"),
    (SMALL, 512, 2, "--lora 16"),
]

# This script prints the peak memory of a run, less the weights and the KV cache. A short run comes
# first, so that the gradients are already allocated and do not count.
_MEASURE = """
import sys, torch, peft, fewbits as fb
from processes import peak, reset_peak

name, context, batch, *options = sys.argv[1:]
model = fb.load_model(name)
if "--train" not in options and "none" not in options:
    cache = "int8" if "--kv-cache" in options else None
    fb.quantize_model(model, fb.Recipe("iq4", kv_cache=cache), "nearest")
if "--lora" in options:
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))

def run(ids):
    if "--train" in options or "--lora" in options:
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        return 0
    cache = model(ids, logits_to_keep=1).cache
    held = (getattr(layer, "stored", None) or (layer.keys, layer.values) for layer in cache.layers)
    # Spare room that was never written to is not resident.
    return sum(part[..., : ids.shape[1], :].nbytes for layer in held for part in layer)

torch.set_grad_enabled("--train" in options or "--lora" in options)
run(torch.randint(1000, (1, 8)))
before = reset_peak()
cache = run(torch.randint(1000, (int(batch), int(context))))
print(peak() - before - cache)
"""


def compare_activations() -> None:
    print_header("Model", "Tokens", "Options", "Estimated, MB", "Measured, MB", "Off by")
    for label, context, batch, options in CASES:
        name, flags = HUB_IDS[label], options.split()
        sizes = "--context", context, "--batch", batch
        output = python("-m", "fewbits", "estimate", name, *sizes, "--json", *flags)
        roles = json.loads(output)["roles"]
        estimated = next(role["bytes"] for role in roles if role["role"] == "activations")
        measured = int(python_without_memory_reuse("-c", _MEASURE, name, context, batch, *flags))
        error = estimated / measured - 1
        cells = label, f"{batch} x {context}", f"`{options}`" if options else ""
        figures = f"{estimated / 1e6:.1f}", f"{measured / 1e6:.1f}", f"{error:+.0%}"
        print_row(*cells, *figures)


def time_inspect(path: Path) -> None:
    """Times `fewbits inspect` on a sparse file that has the header of a large model."""
    size, count = 2 * 8192 * 8192, 2000
    matrix = {"dtype": "BF16", "shape": [8192, 8192]}
    entries = {
        f"layers.{i}.weight": matrix | {"data_offsets": [i * size, (i + 1) * size]}
        for i in range(count)
    }
    header = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(path, 8 + len(header) + count * size)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        listing = json.loads(python("-m", "fewbits", "inspect", path, "--json"))
        times.append(time.perf_counter() - start)
        assert listing["bytes"] == count * size
    what = f"a file of {count * size / 1e9:.0f} GB in {count:,} tensors"
    print(f"\n`fewbits inspect` takes {statistics.median(times):.2f} s on {what}.")


def main(keep: Path) -> None:
    compare_activations()
    with tempfile.TemporaryDirectory() as scratch:
        time_inspect(Path(scratch, "large.safetensors"))
