"""Keeps the table in docs/architectures.md true, by asking the code about a small model of each.

To rewrite it: PYTHONPATH=tests/helpers python tests/project/test_architecture_table.py
"""

import warnings
from itertools import compress
from pathlib import Path

import pytest
from architectures import DECODERS, ENCODERS, EXACT, HYBRIDS, encoder, quantized
from gguf_models import NAMES, float_model
from tiny import byte_tokenizer, vision_language_model
from vision_models import KINDS, tiny_vlm

import fewbits as fb
from fewbits.errors import InputError
from fewbits.inference.adapter import describe_path
from fewbits.inference.fusion.architectures import ARCHITECTURES
from fewbits.modules.meta_model import skeleton_like
from fewbits.workflows.targets import TARGETS

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
HEADER = "| Which | Architectures |\n|---|---|\n"
# The trained models that benchmarks/ or the tests run.
REAL = {
    "llama": "SmolLM2, SmolVLM-256M",
    "smollm3": "SmolLM3-3B",
    "gpt2": "GPT-2",
    "gpt_neox": "pythia-160m",
    "granitemoe": "Granite 3.1 1b-a400m",
    "granitemoehybrid": "Granite 4.0 350M, which has no recurrent layers",
    "bert": "all-MiniLM-L6-v2",
    "modernbert": "ModernBERT-base",
    "whisper": "Whisper tiny",
    "t5": "t5-small",
}


def small_model(folder):
    for kind, changes in (DECODERS | HYBRIDS).values():
        if kind.removesuffix("_text") == folder:
            return quantized(kind, **changes | {"vocab_size": 600})
    if (name := folder.replace("_", "-")) in ENCODERS:
        return encoder(name)[0]
    model = tiny_vlm(folder)[0] if folder in KINDS else vision_language_model(folder)
    return fb.quantize_model(model, EXACT, "nearest")


def exports(model, kind):
    model.config.architectures = [type(model).__name__]
    try:
        TARGETS[kind].check(skeleton_like(model), byte_tokenizer())
    except InputError:
        return False
    return True


def goes_to_gguf():
    """Returns the architectures that export. `small_model` has settings that llama.cpp lacks."""
    with warnings.catch_warnings(action="ignore"):
        models = [model for model in map(float_model, NAMES) if exports(model, "gguf")]
    return {type(model).__module__.split(".")[2] for model in models}


def table():
    folders, in_gguf = dict.fromkeys(folder for folder, _ in ARCHITECTURES), goes_to_gguf()
    rows = {"Fused": [], "Not exported to GGUF": [], "Not exported to compressed-tensors": []}
    for folder in folders:
        with warnings.catch_warnings(action="ignore"):
            model = small_model(folder)
            assert describe_path(model) == "fused blocks"
            belongs = True, folder not in in_gguf, not exports(model, "compressed-tensors")
        for names in compress(rows.values(), belongs):
            names.append(f"`{folder}`")
    rows["Run with released weights"] = [f"`{x}` ({REAL[x]})" for x in folders if x in REAL]
    return HEADER + "".join(f"| {which} | {', '.join(names)} |\n" for which, names in rows.items())


@pytest.mark.exhaustive
def test_the_table_is_current():
    assert table() in PAGE.read_text()


if __name__ == "__main__":
    before, _, rest = PAGE.read_text().partition(HEADER)
    PAGE.write_text(before + table() + "\n" + rest.partition("\n\n")[2])
