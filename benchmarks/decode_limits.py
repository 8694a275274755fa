"""Compares decode with memory's speed on 1 to N threads, and with llama.cpp in long contexts."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from generation import require_agreement, time_ours, time_peer
from llama_peer import Peer, require_fast_build, write_gguf
from timing import (
    against,
    describe_machine,
    median_phase_times,
    print_header,
    print_row,
    smollm,
    wikitext,
)

import fewbits as fb

# llama.cpp needs flash attention for a quantized cache.
PEER_SETTINGS = {"F16, flash": ("F16", True), "F16": ("F16", False), "Q8_0, flash": ("Q8_0", True)}
CACHES = "fp32", "fp16", "int8:g32"


def read_seconds(memory: torch.Tensor) -> tuple[float]:
    """Returns the time of the fastest of torch's ways to read all of a matrix."""
    times = []
    for read in memory.sum, partial(torch.mv, memory, memory[0]), partial(memory.sum, 1):
        start = time.perf_counter()
        read()
        times.append(time.perf_counter() - start)
    return (min(times),)


def bandwidth_rows(size: str, model: Any, ids: torch.Tensor, turns: int) -> list[list[object]]:
    """Returns a row for each number of threads, after 8 tokens of context."""
    weights, most = sum(p.nbytes for p in model.parameters()), torch.get_num_threads()
    memory, rows = torch.ones(1 << 16, 4096), []
    for threads in sorted({most, *(2**i for i in range(most.bit_length()))}):
        torch.set_num_threads(threads)
        rivals = {
            "ours": partial(time_ours, partial(fb.generate, model, draft=None), ids[:, :8]),
            "memory": partial(read_seconds, memory),
        }
        times = median_phase_times(rivals, turns)
        ours, limit = weights / times["ours"][1], memory.nbytes / times["memory"][0]
        rates = f"{1 / times['ours'][1]:.1f}", f"{ours / 1e9:.1f}", f"{limit / 1e9:.1f}"
        target = against(100 * ours / limit, 85) if threads == most else ""
        rows.append([size, threads, *rates, f"{100 * ours / limit:.0f}%", target])
    return rows


def context_rows(
    size: str, model: Any, ids: torch.Tensor, turns: int, contexts: list[int]
) -> list[list[object]]:
    """Returns a row for each context and each of our caches, beside llama.cpp's fastest setting."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        write_gguf(model, path := Path(scratch, "model.gguf"))
        longest = max(contexts)
        peers = {
            name: stack.enter_context(Peer(path, longest + 256, cache=cache, flash=flash))
            for name, (cache, flash) in PEER_SETTINGS.items()
        }
        caches = {format: fb.KVCache(model.config, format) for format in CACHES}
        for cache in caches.values():
            ours = model(ids[:, :longest], cache=cache, logits_to_keep=1).logits[0]
        for peer in peers.values():
            require_agreement(ours, peer.forward(ids[:, :longest].tolist()))
        for context in sorted(contexts, reverse=True):  # Each cache is cut back, and not refilled.
            prompt, generate = ids[:, : context + 1], partial(fb.generate, model, draft=None)
            rivals = {name: partial(time_ours, generate, prompt, c) for name, c in caches.items()}
            rivals |= {name: partial(time_peer, p, prompt, context) for name, p in peers.items()}
            rates = {
                name: 1 / step for name, (_, step) in median_phase_times(rivals, turns).items()
            }
            best = max(peers, key=rates.get)
            for format in CACHES:
                ratio = rates[format] / rates[best]
                cells = f"`{format}`", f"{rates[format]:.1f}", best, f"{rates[best]:.1f}"
                rows.append([size, context, *cells, f"{ratio:.2f}x", against(ratio, 1.5)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["360M", "1.7B"])
    parser.add_argument(
        "--contexts", nargs="*", type=int, default=[256, 2048], help="for the last size"
    )
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    print_header("Model", "Threads", "Tokens/s", "GB/s", "Memory, GB/s", "Share", "Target")
    for size in arguments.sizes:
        tokenizer = transformers.AutoTokenizer.from_pretrained(smollm(size))
        ids = torch.tensor([tokenizer(wikitext(), verbose=False).input_ids])
        model = fb.quantize_model(fb.load_model(smollm(size)), "int4:g32", "nearest")
        for row in bandwidth_rows(size, model, ids, arguments.turns):
            print_row(*row)
    if arguments.contexts:
        print()
        sides = "Our cache", "fewbits, tokens/s", "Its fastest", "llama.cpp, tokens/s"
        print_header("Model", "Context", *sides, "Speed", "Target")
        for row in context_rows(size, model, ids, arguments.turns, arguments.contexts):
            print_row(*row)


if __name__ == "__main__":
    main()
