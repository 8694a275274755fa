"""Compares the rate at which decode reads the weights with the speed of memory."""

import time
from functools import partial
from pathlib import Path

import torch
from model_files import ModelFiles
from models import LARGE, SMALL
from speeds import FEW, plain_decode, time_ours
from tables import print_header, print_row, rate
from timing import median_phase_times

import fewbits as fb


def read_seconds(memory: torch.Tensor) -> tuple[float]:
    """Returns the time of the fastest of torch's ways to read all of a matrix."""
    times = []
    for read in memory.sum, partial(torch.mv, memory, memory[0]), partial(memory.sum, 1):
        start = time.perf_counter()
        read()
        times.append(time.perf_counter() - start)
    return (min(times),)


def main(keep: Path) -> None:
    print_header("Model", "Threads", "Tokens/s", "Weights, GB/s", "torch's read, GB/s", "Share")
    memory, most = torch.ones(1 << 16, 4096), torch.get_num_threads()
    for name in LARGE, SMALL:
        files = ModelFiles(keep, name)
        model, ids = fb.load_model(files.rounded("int4:g32")[0]), files.ids("prose", 0)[:, :FEW]
        weights = sum(p.nbytes for p in model.parameters())
        rivals = {
            "ours": partial(time_ours, plain_decode(model), ids),
            "memory": partial(read_seconds, memory),
        }
        for threads in sorted({most, *(2**i for i in range(most.bit_length()))}):
            torch.set_num_threads(threads)
            (_, step), (read,) = median_phase_times(rivals, turns=3).values()
            ours, limit = weights / step / 1e9, memory.nbytes / read / 1e9
            cells = f"{ours:.1f}", f"{limit:.1f}", f"{ours / limit:.0%}"
            print_row(name, threads, rate(1 / step), *cells)
