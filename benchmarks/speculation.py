"""Times greedy decode with each kind of draft, and checks that the tokens are the same."""

import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from model_files import ModelFiles
from models import HUB_IDS, LARGE, SMALL
from prompts import PROMPTS
from tables import print_header, print_row

import fewbits as fb
from fewbits.inference.runners import graph_runner
from fewbits.runtime.chat import prompt_ids
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.runner import Chunk
from fewbits.runtime.store import Store

REPLY_TOKENS = 128


def decode(model: Any, ids: list[int], tokens: int, draft: Any) -> tuple[list[int], float]:
    """Returns the new tokens, and the seconds from the first of them to the last."""
    times: list[float] = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=list)
    out = fb.generate(
        model, ids, tokens, attention_mask=[1] * len(ids), streamer=clock, draft=draft
    )
    return out[0, len(ids) :].tolist(), times[-1] - times[1]


def measure_drafts(model: Any, tokenizer: Any, tokens: int) -> None:
    small = fb.load_model(HUB_IDS[SMALL])
    drafts = {"none": None, "lookup": "lookup"}
    drafts["135M"] = fb.quantize_model(small, fb.Recipe("int6:g32", "int6:g32"), "nearest")
    steps, seconds = defaultdict(int), defaultdict(float)
    for kind, prompts in PROMPTS.items():
        for prompt in prompts:
            ids = prompt_ids(tokenizer, prompt, None)
            results = {name: decode(model, ids, tokens, each) for name, each in drafts.items()}
            assert all(new == results["none"][0] for new, _ in results.values()), prompt
            for group in kind, "all":
                steps[group] += len(results["none"][0]) - 1
                for name, (_, spent) in results.items():
                    seconds[name, group] += spent
    print_header("Prompts", "No draft", "`lookup`", "The 135M model")
    for group in *PROMPTS, "all":
        cells = [f"{steps[group] / seconds['none', group]:.1f}"]
        for name in "lookup", "135M":
            ratio = seconds["none", group] / seconds[name, group]
            cells.append(f"{steps[group] / seconds[name, group]:.1f}: {ratio:.2f}x")
        print_row(group, *cells)


def measure_rows(model: Any) -> None:
    """Prints the time of a pass over several tokens, after 128 of context."""
    runner, times = graph_runner(model), defaultdict(list)
    store, sequence = Store(runner), CachedSequence([*range(100, 228)], 128, None, 0)
    store.open(sequence, 0)
    store.reserve(sequence, 128 + 16)
    runner.run([Chunk(sequence, sequence.tokens, 0, False)], store.places)
    store.commit(sequence, 128)
    for rows in [1, 2, 3, 4, 6, 8, 12, 16] * 5:
        start = time.perf_counter()
        runner.run([Chunk(sequence, [*range(rows)], rows, True)], store.places)
        times[rows].append(time.perf_counter() - start)
    medians = {rows: sorted(each)[len(each) // 2] for rows, each in times.items()}
    print_header("Rows in a pass", *map(str, medians))
    print_row("ms", *(f"{1000 * each:.0f}" for each in medians.values()))


def main(keep: Path) -> None:
    files = ModelFiles(keep, LARGE)
    model = fb.load_model(files.rounded("int4:g32")[0])
    measure_drafts(model, files.tokenizer, REPLY_TOKENS)
    measure_rows(model)
