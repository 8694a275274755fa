"""Times prefill and decode against llama.cpp, and measures the loss from quantized KV caches."""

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
from fewbits.inference.fused_forward import describe_path

PROMPT, STEPS, LONG, BATCH = 256, 32, 4096, 8
# Each format has its name in llama.cpp, and the target speedups for prefill and for decode.
FORMATS = {
    "int4:g32": ("Q4_0", 1.5, 1.4),
    "iq4:g32": ("IQ4_NL", 1.15, 1.25),
    "int8:g32": ("Q8_0", 1.15, 1.25),
}

Seconds = tuple[float, float]  # the time to the first token, and the time for each later one


class Clock:
    """A transformers streamer that records when each token arrives."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times = []

    def put(self, _: object = None) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> Seconds:
        first_token = self.times[-STEPS - 1]
        return first_token - self.start, (self.times[-1] - first_token) / STEPS


def time_ours(
    generate: Callable[..., object], ids: torch.Tensor, cache: fb.KVCache | None = None
) -> Seconds:
    """Times `generate`. A `cache` that holds the prompt is first cut back to before its last id."""
    if cache is not None:
        cache.crop(ids.shape[1] - 1 - cache.get_seq_length())
    counts = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}
    clock = Clock()
    generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, cache=cache, **counts)
    return clock.end()


def time_peer(peer: Peer, ids: torch.Tensor, kept: int = 0) -> Seconds:
    """Times greedy generation in llama.cpp, reusing the first `kept` tokens of its KV cache."""
    peer.truncate_cache(kept)
    tokens = ids[:, kept:].tolist()
    clock = Clock()
    for _ in range(STEPS + 1):
        tokens = peer.forward(tokens).argmax(-1)[:, None].tolist()
        clock.put()
    return clock.end()


def decode_times(
    model: torch.nn.Module,
    peer: Peer,
    ids: torch.Tensor,
    turns: int,
    cache: fb.KVCache | None = None,
) -> list[float]:
    """Returns the median seconds of a decode step in fewbits and in llama.cpp.

    With a `cache`, both must already have run the prompt up to its last token.
    """
    rivals = {
        "ours": partial(time_ours, partial(fb.generate, model, draft=None), ids, cache),
        "peer": partial(time_peer, peer, ids, 0 if cache is None else ids.shape[1] - 1),
    }
    return [step for _, step in median_phase_times(rivals, turns).values()]


def divergence(reference: object, other: object) -> float:
    """Returns the mean KL divergence between two arrays of logits, in nats."""
    p, q = (torch.as_tensor(logits).log_softmax(-1) for logits in (reference, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def require_agreement(ours: torch.Tensor, theirs: object) -> None:
    """Raises unless the two engines give nearly the same logits."""
    if not (kl := divergence(ours, theirs)) < 0.03:
        raise AssertionError(f"the two disagree on the same weights: KL {kl:.3f}")


class Comparison:
    """One model in one format, which fewbits and llama.cpp run from the same codes and scales."""

    def __init__(
        self, size: str, original: torch.nn.Module, format: str, path: Path, turns: int
    ) -> None:
        self.size, self.format, self.path, self.turns = size, format, path, turns
        shared = copy.deepcopy(original, {id(p): p for p in original.parameters()})
        self.model = fb.quantize_model(shared, format, "nearest")
        assert describe_path(self.model) == "fused blocks"
        self.generate = partial(fb.generate, self.model, draft=None)
        write_gguf(self.model, path)
        self.bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        assert abs(self.bytes / path.stat().st_size - 1) < 0.03

    def report(
        self, case: str, ours: float, theirs: float, tokens: int, target: float, step_bytes: int = 0
    ) -> None:
        """Prints a row from the seconds for `tokens` tokens and the bytes that one step reads."""
        cells = [self.size, f"`{self.format}`, {FORMATS[self.format][0]}", case]
        for seconds in ours, theirs:
            bandwidth = f"{step_bytes / seconds / 1e9:.1f}" if step_bytes else ""
            cells += f"{tokens / seconds:.1f}", bandwidth
        print_row(*cells, f"{theirs / ours:.2f}x", against(theirs / ours, target))

    def short(self, ids: torch.Tensor) -> None:
        """Compares prefill and decode on a short prompt."""
        _, prefill_target, decode_target = FORMATS[self.format]
        ids = ids[None, :PROMPT]
        with Peer(self.path, 512) as peer:
            ours = self.model(ids[:, :32]).logits[0]
            require_agreement(ours, peer.forward(ids[:, :32].tolist(), all_logits=True))
            rivals = {
                "ours": partial(time_ours, self.generate, ids),
                "peer": partial(time_peer, peer, ids),
            }
            if self.format == "int4:g32":
                rivals["plain"] = partial(time_ours, self.model.generate, ids)
            few = ids[:, :8]  # After so few tokens, attention costs almost nothing.
            rivals["ours, few"] = partial(time_ours, self.generate, few)
            rivals["peer, few"] = partial(time_peer, peer, few)
            times = median_phase_times(rivals, self.turns)
        self.report("reading", times["ours"][0], times["peer"][0], PROMPT, prefill_target)
        decode = {name: seconds for name, (_, seconds) in times.items()}
        for case, ours, theirs, target in (
            ("generating", "ours", "peer", decode_target),
            ("generating after 8", "ours, few", "peer, few", decode_target),
            ("generating, `model.generate`", "plain", "peer", 1),
        ):
            if ours in decode:
                self.report(case, decode[ours], decode[theirs], 1, target, self.bytes)

    def long(self, ids: torch.Tensor) -> None:
        """Compares decode after a long prompt, with 8-bit KV caches."""
        ids = ids[None, : LONG + 1]
        cache = fb.KVCache(self.model.config, "int8:g32")
        with Peer(self.path, LONG + 256, cache="Q8_0") as peer:
            ours = self.model(ids[:, :LONG], cache=cache, logits_to_keep=1).logits[0]
            require_agreement(ours, peer.forward(ids[:, :LONG].tolist()))
            times = decode_times(self.model, peer, ids, self.turns, cache)
        case = f"generating after {LONG}, 8-bit cache"
        self.report(case, *times, 1, 1.4, self.bytes + cache.nbytes)

    def batch(self, ids: torch.Tensor) -> None:
        """Compares decode for several sequences at once."""
        ids = ids[: BATCH * 32].view(BATCH, 32)
        with Peer(self.path, 256, BATCH) as peer:
            require_agreement(self.model(ids).logits[:, -1], peer.forward(ids.tolist()))
            times = decode_times(self.model, peer, ids, self.turns)
        self.report(f"generating, {BATCH} sequences", *times, BATCH, 1.3, self.bytes)


def cache_losses(
    size: str, original: torch.nn.Module, ids: torch.Tensor, path: Path
) -> list[list[str]]:
    """Returns a table row for each KV cache format, with its KL divergence in both engines.

    The weights are exact, so that only the cache differs from the float32 original.
    """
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
                peer.truncate_cache(0)
                logits = peer.forward(window.tolist(), all_logits=True)
                theirs += divergence(expected, logits) / len(windows)
        ideal_bytes = 2 * len(cache.layers) * cache.layers[0].keys.numel() * bits / 8
        ratio, excess = ours / theirs, cache.nbytes / ideal_bytes
        kl = f"{ours:.5f}", f"{theirs:.5f}", f"{ratio:.2f}x", against(ratio, 1, at_most=True)
        memory = f"{excess:.3f}", against(excess, 1.05, at_most=True)
        rows.append([size, f"`{format}`, {name}", *kl, *memory])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--formats", nargs="+", default=[*FORMATS], choices=FORMATS)
    parser.add_argument("--cases", nargs="+", default=["short", "long", "batch", "loss"])
    arguments = parser.parse_args()
    text = wikitext()
    losses = []
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    rates = "fewbits, tokens/s", "GB/s", "llama.cpp, tokens/s", "GB/s"
    print_header("Model", "Weights", "Case", *rates, "Speed", "Target")
    for size in arguments.sizes:
        name = smollm(size)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
        turns = {"135M": 11, "360M": 5}.get(size, 3)
        original = fb.load_model(name)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.gguf")
            for format in arguments.formats:
                comparison = Comparison(size, original, format, path, turns)
                cases = {
                    "short": True,
                    "long": format == "int4:g32",
                    "batch": (size, format) == ("360M", "int4:g32"),
                }
                for case in arguments.cases:
                    if cases.get(case):
                        getattr(comparison, case)(ids)
            if "loss" in arguments.cases and size != "1.7B":
                losses += cache_losses(size, original, ids, path)
    print()
    kl = "fewbits, KL", "llama.cpp, KL", "Ratio", "Target"
    print_header("Model", "Cache", *kl, "Bytes / format's", "Target")
    for row in losses:
        print_row(*row)


if __name__ == "__main__":
    main()
