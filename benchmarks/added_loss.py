"""Measures what the default KV cache and the folding of scales add to the loss of real models."""

import os
from pathlib import Path
from unittest import mock

import texts
import torch
import transformers
from models import HUB_IDS
from speeds import after_first, divergence
from tables import print_header, print_row

import fewbits as fb
from fewbits.inference.kv_cache import cache_format_of, set_cache_format
from fewbits.inference.prepare import settle_rounding
from fewbits.kernels.cpu import BACKENDS
from fewbits.models.load import _change_compute

_TOKENS = 256
_FOLDING = next(name for name in BACKENDS if name not in ("avx2", "avx512bw"))


def _row(hub_id: str) -> list[str]:
    ids = texts.prose(transformers.AutoTokenizer.from_pretrained(hub_id))[:1, :_TOKENS]
    original = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.bfloat16)
    formats = cache_format_of(model := fb.quantize_model(original, "iq4", "nearest"))

    def logits(compute: str | None, cache: object) -> torch.Tensor:
        _change_compute(model, fb.Recipe(compute=compute), model.device)
        settle_rounding(model, fb.Recipe(compute=compute))
        set_cache_format(model, cache)
        return after_first(model(ids, use_cache=True).logits[0])

    exact, others = logits(None, None), [logits(None, formats), logits("int8:g32", None)]
    with mock.patch.dict(os.environ, FEWBITS_ISA=_FOLDING):
        others.append(logits("auto", formats))
    cache, plain, default = (divergence(exact, each) for each in others)
    return [str(formats), *(f"{kl:.4f}" for kl in (cache, plain, default, default - plain))]


def main(_: Path) -> None:
    print_header(
        "Model",
        "Its cache",
        "The cache alone",
        "`int8:g32` alone",
        f"The defaults, on `{_FOLDING}`",
        "Added to `int8:g32`",
    )
    for name, hub_id in HUB_IDS.items():
        print_row(name, *_row(hub_id))
