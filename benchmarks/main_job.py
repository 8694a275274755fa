"""The whole `fewbits quantize` command: time, size and loss; and the memory that loading takes."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers
from timing import against, describe_machine, print_header, print_row, wikitext

import fewbits as fb

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))

# The peak that loading and one forward pass add to a process that has imported all it needs.
_MEMORY = """
import sys, torch, transformers, fewbits
from pathlib import Path

def peak():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])

fewbits.load_model, transformers.LlamaForCausalLM
before = peak()
with torch.no_grad():
    assert fewbits.load_model(sys.argv[1])(torch.arange(32)[None]).logits.isfinite().all()
print(peak() - before)
"""


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def at_most(name: str, value: float, target: float | None, digits: int) -> None:
    print_row(name, f"{value:.{digits}f}", against(value, target, at_most=True))


def measure_command(folder: Path, text: str) -> None:
    original = fb.load_model(SMALL)  # downloads it, before the clock starts
    ids = transformers.AutoTokenizer.from_pretrained(SMALL)(text, verbose=False).input_ids[:4096]
    options = "--weights", "int4:g32", "--method", "search", "--json"
    start = time.perf_counter()
    result = json.loads(python("-m", "fewbits", "quantize", SMALL, "-o", folder, *options))
    at_most("135M: the whole command, s", time.perf_counter() - start, 60, 1)
    at_most("135M: weight file, MB", result["bytes"] / 1e6, 91, 2)
    models = {
        "as saved (int8 compute)": fb.load_model(folder),
        "float32 compute": fb.load_model(folder, compute="fp32"),
        "float32 compute, no calibration": fb.quantize_model(
            fb.load_model(SMALL), fb.Recipe(compute=None), "search"
        ),
    }
    for name, model in models.items():
        at_most(f"135M: KL, {name}", fb.evaluate(model, original, ids).kl, 0.21, 4)


def measure_memory(folder: Path) -> None:
    fb.save_model(fb.quantize_model(fb.load_model(LARGE), method="nearest"), folder)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    at_most("1.7B: weight file, MB", size / 1e6, None, 0)
    at_most("1.7B: added peak memory / file", int(python("-c", _MEMORY, folder)) / size, 1.3, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    text = wikitext()
    transformers.logging.disable_progress_bar()
    describe_machine()
    print_header("Figure", "Measured", "Target")
    with tempfile.TemporaryDirectory() as scratch:
        measure_command(Path(scratch, "small"), text)
        measure_memory(Path(scratch, "large"))


if __name__ == "__main__":
    main()
