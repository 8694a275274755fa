"""Measures the loss from a quantized KV cache in fewbits and in llama.cpp."""

from pathlib import Path
from statistics import fmean

import texts
from llama_peer import Peer
from model_files import ModelFiles
from models import SMALL
from speeds import divergence
from tables import print_header, print_row, ratio

import fewbits as fb


def main(keep: Path) -> None:
    """The weights are exact, so that only the cache differs from the float32 original."""
    files = ModelFiles(keep, SMALL)
    model = fb.quantize_model(fb.load_model(files.hub_id), fb.Recipe("bf16", "bf16"))
    print_header("Cache", "fewbits, KL", "llama.cpp, KL", "Ratio")
    for format, name in ("int8:g32", "Q8_0"), ("int4:g32", "Q4_0"):
        ours, theirs = [], []
        with Peer(files.wide(), texts.WINDOW, cache=name) as peer:
            for window in range(4):
                ids, exact = files.ids("prose", window), files.original
                expected = exact(ids).logits[0]
                cache = fb.KVCache(model.config, format)
                ours.append(divergence(expected, model(ids, cache=cache).logits[0]))
                peer.truncate_cache(0)
                logits = peer.forward(ids[0].tolist(), all_logits=True)
                theirs.append(divergence(expected, logits))
        means = fmean(ours), fmean(theirs)
        print_row(f"`{format}`, {name}", *(f"{x:.5f}" for x in means), ratio(*means, True))
