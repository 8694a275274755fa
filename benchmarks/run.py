"""Reruns the benchmarks, and writes their tables and plots into docs/benchmarks.md.

Each section runs in a process of its own, and is written as soon as it has finished.
"""

import argparse
import importlib
import platform
import re
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from processes import python

from fewbits.utils.files import staged

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
# Each section's function takes the folder of kept files, and prints its tables.
SECTIONS = {
    "defaults": "defaults.main",
    "same-weights": "same_weights.large_models",
    "long-context": "long_context.main",
    "smollm": "loss_and_speed.smollm",
    "granite": "loss_and_speed.granite",
    "other-models": "same_weights.other_models",
    "todays-models": "todays_models.main",
    "prediction-head": "prediction_head.main",
    "long-states": "long_states.main",
    "recurrent-tensors": "recurrent_tensors.main",
    "start": "start.main",
    "bandwidth": "bandwidth.main",
    "kv-cache": "kv_cache.main",
    "added-loss": "added_loss.main",
    "our-gguf": "gguf_quality.main",
    "our-mlx": "mlx_quality.main",
    "gsm8k": "gsm8k.main",
    "their-gguf": "same_weights.their_files",
    "speculation": "speculation.main",
    "serving": "serving.one_client",
    "eight-clients": "serving.eight_clients",
    "constraints": "constraints.main",
    "encoders": "encoders.main",
    "embedding-formats": "embedding_formats.main",
    "command": "main_job.main",
    "several-sizes": "several_sizes.main",
    "growth": "growth.main",
    "calibration-memory": "growth.calibration",
    "estimates": "estimates.main",
    "training-loss": "training.compare_losses",
    "training-recipes": "training.compare_recipes",
    "torch-layers": "layer_kinds.main",
    "optimizer": "training.compare_optimizers",
    "saved-activations": "training.compare_saved",
    "qlora": "training.compare_qlora",
    "linear": "linear.main",
    "casts": "casts.main",
    "accumulators": "accumulators.main",
}
# A virtual machine often hides the processor's model name, but not its family.
_AMD_FAMILIES = {"23": "Zen or Zen 2", "25": "Zen 3 or Zen 4", "26": "Zen 5"}


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(.+?)\s*: (.*)", info, re.MULTILINE))
    name = facts.get("model name", platform.machine())
    family = _AMD_FAMILIES.get(facts.get("cpu family")) if "AMD" in name else None
    return f"{name} ({family})" if family else name


def measure(section: str, keep: Path) -> None:
    """Prints a section's tables, and what they were measured on."""
    import torch
    import transformers

    from fewbits.kernels.backends import cpu_backend

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    module, function = SECTIONS[section].split(".")
    getattr(importlib.import_module(module), function)(keep)
    threads = torch.get_num_threads()
    print(
        f"\n*Section `{section}`: {processor()}, {threads} thread{'s' * (threads > 1)}, "
        f"`{cpu_backend().name}` kernels, torch {version('torch')}.*"
    )


def with_section(page: str, section: str, tables: str) -> str:
    """Returns the page with new tables between the section's two markers."""
    start, end = f"<!-- {section} -->\n", f"<!-- end of {section} -->"
    before, _, rest = page.partition(start)
    if end not in rest:
        raise SystemExit(f"{PAGE} lacks the markers {start.strip()} and {end}")
    return f"{before}{start}\n{tables.strip()}\n\n{rest[rest.index(end) :]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"default: all, which are {', '.join(SECTIONS)}"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the quantized models here, and reuse those that it has; empty it after a change "
        "to how fewbits rounds",
    )
    parser.add_argument("--print", action="store_true", help="print the tables, and leave the page")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        keep = (arguments.keep or Path(scratch)).absolute()
        keep.mkdir(parents=True, exist_ok=True)
        for section in arguments.sections or SECTIONS:
            if arguments.print:
                measure(section, keep)
                continue
            with_section(PAGE.read_text(encoding="utf-8"), section, "")  # Fail before the work.
            start = time.perf_counter()
            tables = python(__file__, section, "--print", "--keep", keep)
            page = with_section(PAGE.read_text(encoding="utf-8"), section, tables)
            with staged(PAGE, overwrite=True) as temporary:
                temporary.write_text(page, encoding="utf-8")
            print(f"{tables}\n{section} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
