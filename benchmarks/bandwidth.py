"""Compares the rate at which decode reads the weights with the speed of memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from model_files import ModelFiles
from models import LARGE, SMALL
from speeds import FEW, STEPS, Rival, our_rival, plain_decode, token_times
from tables import print_header, print_row, rate

import fewbits as fb


def reading(read: Callable[[], object]) -> Rival:
    """Returns a rival whose every step is one read of memory."""

    def run(streamer: Any) -> None:
        streamer.put()
        for _ in range(STEPS + 1):
            streamer.put(read())

    return run


def main(keep: Path) -> None:
    print_header("Model", "Threads", "Tokens/s", "Weights, GB/s", "torch's read, GB/s", "Share")
    memory, most = torch.ones(1 << 16, 4096), torch.get_num_threads()
    for name in LARGE, SMALL:
        files = ModelFiles(keep, name)
        model, ids = fb.load_model(files.rounded("int4:g32")[0]), files.ids("prose", 0)[:, :FEW]
        weights = sum(p.nbytes for p in model.parameters())
        rivals = {
            "ours": our_rival(plain_decode(model), ids),
            "sum": reading(memory.sum),
            "row sums": reading(partial(memory.sum, 1)),
            "product": reading(partial(torch.mv, memory, memory[0])),
        }
        for threads in sorted({most, *(2**i for i in range(most.bit_length()))}):
            torch.set_num_threads(threads)
            step, *reads = (later for _, later in token_times(rivals, turns=1).values())
            ours, limit = weights / step / 1e9, memory.nbytes / min(reads) / 1e9
            cells = f"{ours:.1f}", f"{limit:.1f}", f"{ours / limit:.0%}"
            print_row(name, threads, rate(1 / step), *cells)
