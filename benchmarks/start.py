"""Times a command from its start to its first token, beside llama-cpp-python, with its memory."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from model_files import ModelFiles
from models import LARGE, SMALL
from tables import print_header, print_row, ratio

import fewbits
from fewbits.checkpoints.sources import weight_bytes

PROMPT, ANSWER, TOKENS = "What is the capital of France?", "The capital of France is Paris.", 7
ROUNDS = 5
# Repacking speeds up llama.cpp's products, but it reads every weight first.
_PEER = """
import sys
import llama_cpp

path, threads, repacks, prompt, tokens = sys.argv[1:]
defaults = llama_cpp.llama_cpp.llama_model_default_params

def options():
    made = defaults()
    made.use_extra_bufts = repacks == "True"
    return made

llama_cpp.llama_cpp.llama_model_default_params = options
threads = {"n_threads": int(threads), "n_threads_batch": int(threads)}
model = llama_cpp.Llama(path, flash_attn=True, verbose=False, **threads)
turns, greedy = [{"role": "user", "content": prompt}], {"temperature": 0, "max_tokens": int(tokens)}
for chunk in model.create_chat_completion(turns, stream=True, **greedy):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""
# A child's peak counts the memory of the process that it was forked from, so a small one forks it.
_WATCHER = """
import resource, subprocess, sys, time

print(time.monotonic(), flush=True)
subprocess.run(sys.argv[1:], check=True)
print("\\n", 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Start(NamedTuple):
    seconds: float  # to the first byte of the reply
    peak: int  # of resident memory, with the mapped pages


def started(*arguments: object, **variables: str) -> Start:
    """Runs Python, and raises unless it prints the right answer."""
    command = [sys.executable, "-c", _WATCHER, sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        begun, first = float(process.stdout.readline()), process.stdout.read(1)
        seconds = time.monotonic() - begun
        rest, errors = process.communicate()
    text, _, peak = (first + rest).decode().rstrip().rpartition("\n")
    if text.strip() != ANSWER or b"note:" in errors:
        raise AssertionError(f"{arguments[-4:]} gave {text!r}: {errors.decode()}")
    return Start(seconds, int(peak))


def in_turns(runs: list[Callable[[], Start]]) -> list[Start]:
    rounds = [[run() for run in runs] for _ in range(ROUNDS)]
    return [Start(*map(median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def main(keep: Path) -> None:
    compileall.compile_dir(Path(fewbits.__file__).parent, quiet=1)  # as pip does
    print_header(
        "Model", "Run by", "First start", "Its peak memory", "Second start",
        "Against llama-cpp-python's best", "Its peak memory", "Beyond the weights",
    )  # fmt: skip
    for name in SMALL, LARGE:
        folder, gguf = ModelFiles(keep, name).rounded("int4:g32")
        with tempfile.TemporaryDirectory(dir=keep) as cache:
            command = partial(started, "-m", "fewbits", "generate", FEWBITS_CACHE=cache)
            ours = [partial(command, x, PROMPT, "--max-new-tokens", TOKENS) for x in (folder, gguf)]
            peer = partial(started, "-c", _PEER, gguf, torch.get_num_threads())
            theirs = [partial(peer, repacks, PROMPT, TOKENS) for repacks in (True, False)]
            for path in gguf, *folder.iterdir():
                path.read_bytes()  # All runs find their files in the page cache.
            firsts = [*(run() for run in ours), None, None]
            seconds = in_turns(ours + theirs)
        best = min(each.seconds for each in seconds[2:])
        rows = "fewbits, folder", "fewbits, GGUF", "llama-cpp-python", "the same, not repacking"
        for row, first, second in zip(rows, firsts, seconds, strict=True):
            print_row(
                name,
                row,
                *((f"{first.seconds:.1f} s", megabytes(first.peak)) if first else ("", "")),
                f"{second.seconds:.2f} s",
                ratio(second.seconds, best, lower_is_better=True) if first else "",
                megabytes(second.peak),
                megabytes(second.peak - weight_bytes(folder)),
            )
