"""Measures the loss from rounding each kind of tensor of a recurrent layer, and nothing else."""

import copy
from pathlib import Path

import texts
import torch
import transformers
from small_hybrids import trained
from tables import print_header, print_row

import fewbits as fb

_WINDOWS, _LENGTH, _PART = 2, 4000, 500
_FORMATS = "int4:g32", "int8:g32"
_ALL = slice(None)
# Each kind is the endings of its modules' names, and the rows to round. The MLP comes first, since
# the others are compared with it.
_KINDS = {
    "qwen3.5": {
        "MLP": (("gate_proj", "up_proj", "down_proj"), _ALL),
        "attention": (("q_proj", "k_proj", "v_proj", "o_proj"), _ALL),
        **{
            f"`{name}`": (name, _ALL)
            for name in ("conv1d", "in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z", "out_proj")
        },
    },
    "granite4": {
        "MLP": (("input_linear", "output_linear"), _ALL),
        "`conv1d`": ("conv1d", _ALL),
        "`in_proj`, z": ("in_proj", slice(0, 256)),
        "`in_proj`, x": ("in_proj", slice(256, 512)),
        "`in_proj`, B": ("in_proj", slice(512, 544)),
        "`in_proj`, C": ("in_proj", slice(544, 576)),
        "`in_proj`, dt": ("in_proj", slice(576, 584)),
        "`out_proj`": ("mamba.out_proj", _ALL),
    },
    "lfm2": {
        "MLP": (("w1", "w2", "w3"), _ALL),
        "`conv`": ("conv.conv", _ALL),
        "`in_proj`": ("in_proj", _ALL),
        "`out_proj`": ("conv.out_proj", _ALL),
    },
}


def _rounded(original, endings, rows: slice, format: str):
    """Returns a float copy with these rows rounded, and the bytes that they would take."""
    model, size = copy.deepcopy(original), 0
    for name, module in model.named_modules():
        if name.endswith(endings):
            matrix = module.weight.flatten(1)[rows]
            packed = fb.quantize(matrix, format, "search")
            matrix.copy_(packed.dequantize())
            size += packed.nbytes
    return model, size


def _log_probabilities(model, windows: torch.Tensor) -> torch.Tensor:
    """Returns float64, since the loss at 8 bits is near the rounding error of float32."""
    logits = torch.cat([model(ids[None], use_cache=False).logits for ids in windows])
    return logits.double().log_softmax(-1)


def _print_model(name: str, folder: Path) -> None:
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(texts.wikitext()).input_ids
    windows = torch.tensor(ids[: _WINDOWS * _LENGTH]).view(_WINDOWS, _LENGTH)
    expected, usual = _log_probabilities(original, windows), None
    for kind, (endings, rows) in _KINDS[name].items():
        models, sizes = zip(*(_rounded(original, endings, rows, f) for f in _FORMATS), strict=True)
        at_4, at_8 = (
            (expected.exp() * (expected - _log_probabilities(model, windows))).sum(-1).mean(0)
            for model in models
        )
        saved = sizes[1] - sizes[0]
        cost = (at_4.mean() - at_8.mean()) / saved
        usual = usual or cost
        growth = at_4[-_PART:].mean() / at_4[:_PART].mean()
        losses = f"{1e6 * at_4.mean():,.0f}", f"{1e6 * at_8.mean():.2f}"
        print_row(name, kind, *losses, f"{saved:,}", f"{cost / usual:.1f}x", f"{growth:.2f}x")


def main(keep: Path) -> None:
    folders = {name: trained(keep, name) for name in _KINDS}
    losses = "KL at 4 bits, 10⁻⁶", "KL at 8 bits, 10⁻⁶"
    costs = "Bytes saved", "KL a byte, over the MLP's", "Late over early"
    print_header("Model", "Rounded", *losses, *costs)
    for name, folder in folders.items():
        _print_model(name, folder)
