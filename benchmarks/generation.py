"""Reading and generating beside llama.cpp, on the same weights, and what narrow caches lose."""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from llama_peer import Peer, require_fast_build, write_gguf
from timing import against, describe_machine, median_results, print_header, print_row, wikitext

import fewbits as fb
from fewbits.inference.fused_forward import describe_path

PROMPT, STEPS, LONG, BATCH = 256, 32, 4096, 8
# llama.cpp's name for each format, and the targets for reading and generating.
FORMATS = {
    "int4:g32": ("Q4_0", 1.5, 1.4),
    "iq4:g32": ("IQ4_NL", 1.15, 1.25),
    "int8:g32": ("Q8_0", 1.15, 1.25),
}

Seconds = tuple[float, float]  # until the first token, and for each later one


class Clock:
    """A streamer."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), []

    def put(self, _: object = None) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> Seconds:
        return self.times[-STEPS - 1] - self.start, (
            self.times[-1] - self.times[-STEPS - 1]
        ) / STEPS


def time_ours(
    generate: Callable[..., object], ids: torch.Tensor, cache: fb.KVCache | None = None
) -> Seconds:
    if cache is not None:
        cache.crop(ids.shape[1] - 1 - cache.get_seq_length())
    counts, clock = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}, Clock()
    generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, cache=cache, **counts)
    return clock.end()


def time_peer(peer: Peer, ids: torch.Tensor, kept: int = 0) -> Seconds:
    peer.keep(kept)
    tokens, clock = ids[:, kept:].tolist(), Clock()
    for _ in range(STEPS + 1):
        tokens = peer.read(tokens).argmax(-1)[:, None].tolist()
        clock.put()
    return clock.end()


def divergence(reference: object, other: object) -> float:
    p, q = (torch.as_tensor(logits).log_softmax(-1) for logits in (reference, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def require_agreement(ours: torch.Tensor, theirs: object) -> None:
    if not (kl := divergence(ours, theirs)) < 0.03:
        raise AssertionError(f"the two disagree on the same weights: KL {kl:.3f}")


class Race:
    def __init__(
        self, size: str, original: torch.nn.Module, format: str, path: Path, turns: int
    ) -> None:
        self.size, self.format, self.path, self.turns = size, format, path, turns
        shared = copy.deepcopy(original, {id(p): p for p in original.parameters()})
        self.model = fb.quantize_model(shared, format, "nearest")
        assert describe_path(self.model) == "fused blocks"
        self.ours = partial(fb.generate, self.model)
        write_gguf(self.model, path)
        self.bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        assert abs(self.bytes / path.stat().st_size - 1) < 0.03

    def report(
        self, case: str, ours: float, theirs: float, tokens: int, target: float, read: int = 0
    ) -> None:
        """`read`: the bytes that one step reads."""
        cells = []
        for seconds in ours, theirs:
            cells += f"{tokens / seconds:.1f}", f"{read / seconds / 1e9:.1f}" if read else ""
        name = f"`{self.format}`, {FORMATS[self.format][0]}"
        print_row(
            self.size, name, case, *cells, f"{theirs / ours:.2f}x", against(theirs / ours, target)
        )

    def short(self, ids: torch.Tensor) -> None:
        ids, (_, reading_target, step_target) = ids[None, :PROMPT], FORMATS[self.format]
        with Peer(self.path, 512) as peer:
            require_agreement(
                self.model(ids[:, :32]).logits[0], peer.read(ids[:, :32].tolist(), True)
            )
            rivals = {
                "ours": partial(time_ours, self.ours, ids),
                "peer": partial(time_peer, peer, ids),
            }
            if self.format == "int4:g32":
                rivals["plain"] = partial(time_ours, self.model.generate, ids)
            few = ids[:, :8]  # where attention costs next to nothing
            rivals["ours, few"] = partial(time_ours, self.ours, few)
            rivals["peer, few"] = partial(time_peer, peer, few)
            times = median_results(rivals, self.turns)
        self.report("reading", times["ours"][0], times["peer"][0], PROMPT, reading_target)
        self.report("generating", times["ours"][1], times["peer"][1], 1, step_target, self.bytes)
        few_times = times["ours, few"][1], times["peer, few"][1]
        self.report("generating after 8", *few_times, 1, step_target, self.bytes)
        if "plain" in times:
            self.report(
                "generating, `model.generate`",
                times["plain"][1],
                times["peer"][1],
                1,
                1,
                self.bytes,
            )

    def long(self, ids: torch.Tensor) -> None:
        ids, cache = ids[None, : LONG + 1], fb.KVCache(self.model.config, "int8:g32")
        with Peer(self.path, LONG + 256, cache="Q8_0") as peer:
            ours = self.model(ids[:, :LONG], cache=cache, logits_to_keep=1).logits[0]
            require_agreement(ours, peer.read(ids[:, :LONG].tolist()))
            rivals = {
                "ours": partial(time_ours, self.ours, ids, cache),
                "peer": partial(time_peer, peer, ids, LONG),
            }
            times = median_results(rivals, self.turns)
        read = self.bytes + cache.nbytes
        self.report(
            f"generating after {LONG}, 8-bit cache",
            times["ours"][1],
            times["peer"][1],
            1,
            1.4,
            read,
        )

    def batch(self, ids: torch.Tensor) -> None:
        ids = ids[: BATCH * 32].view(BATCH, 32)
        with Peer(self.path, 256, BATCH) as peer:
            require_agreement(self.model(ids).logits[:, -1], peer.read(ids.tolist()))
            rivals = {
                "ours": partial(time_ours, self.ours, ids),
                "peer": partial(time_peer, peer, ids),
            }
            times = median_results(rivals, self.turns)
        self.report(
            f"generating, {BATCH} sequences",
            times["ours"][1],
            times["peer"][1],
            BATCH,
            1.3,
            self.bytes,
        )


def cache_losses(
    size: str, original: torch.nn.Module, ids: torch.Tensor, path: Path
) -> list[list[str]]:
    """With exact weights, so that the cache is all that differs from the float32 original."""
    windows = ids[:2048].view(-1, 1, 512)
    exact = [original(window).logits[0] for window in windows]
    model = fb.quantize_model(copy.deepcopy(original), fb.Recipe("bf16", "bf16"))
    write_gguf(original, path)
    rows = []
    for format, name, bits in ("int8:g32", "Q8_0", 8.5), ("int4:g32", "Q4_0", 4.5):
        ours = theirs = 0.0
        with Peer(path, 512, cache=name) as peer:
            for window, expected in zip(windows, exact, strict=True):
                cache = fb.KVCache(model.config, format)
                ours += divergence(expected, model(window, cache=cache).logits[0]) / len(windows)
                peer.keep(0)
                theirs += divergence(expected, peer.read(window.tolist(), True)) / len(windows)
        excess = cache.nbytes / (2 * len(cache.layers) * cache.layers[0].keys.numel() * bits / 8)
        kl = (
            f"{ours:.5f}",
            f"{theirs:.5f}",
            f"{ours / theirs:.2f}x",
            against(ours / theirs, 1, True),
        )
        rows.append(
            [size, f"`{format}`, {name}", *kl, f"{excess:.3f}", against(excess, 1.05, True)]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--formats", nargs="+", default=[*FORMATS], choices=FORMATS)
    parser.add_argument("--cases", nargs="+", default=["short", "long", "batch", "loss"])
    arguments, text, losses = parser.parse_args(), wikitext(), []
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    print_header(
        "Model",
        "Weights",
        "Case",
        "fewbits, tokens/s",
        "GB/s",
        "llama.cpp, tokens/s",
        "GB/s",
        "Speed",
        "Target",
    )
    for size in arguments.sizes:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        ids = torch.tensor(
            transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        )
        original = fb.load_model(name)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.gguf")
            for format in arguments.formats:
                race = Race(size, original, format, path, {"135M": 11, "360M": 5}.get(size, 3))
                cases = {
                    "short": True,
                    "long": format == "int4:g32",
                    "batch": (size, format) == ("360M", "int4:g32"),
                }
                for case in arguments.cases:
                    if cases.get(case):
                        getattr(race, case)(ids)
            if "loss" in arguments.cases and size != "1.7B":
                losses += cache_losses(size, original, ids, path)
    print()
    print_header(
        "Model",
        "Cache",
        "fewbits, KL",
        "llama.cpp, KL",
        "Ratio",
        "Target",
        "Bytes / format's",
        "Target",
    )
    for row in losses:
        print_row(*row)


if __name__ == "__main__":
    main()
