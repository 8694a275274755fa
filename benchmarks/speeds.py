"""Times prefill and decode in fewbits and in llama.cpp, in turns, with a sweep of its settings."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llama_peer import Peer
from timing import median_phase_times, wait_until_idle

import fewbits as fb

FEW, SHORT, LONG, STEPS = 8, 256, 4096, 32
# llama.cpp's cache type and whether flash attention is on. A quantized cache needs it on.
SETTINGS = {"flash": ("F16", True), "no flash": ("F16", False), "Q8_0 cache": ("Q8_0", True)}
_CHUNK = 512  # llama.cpp's own batch for prefill


class Speed(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


class _Clock:
    """A transformers streamer that records when each token arrives."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times = []

    def put(self, _: object = None) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> tuple[float, float]:
        """Returns the seconds until the first token, and for each later one."""
        first_token = self.times[-STEPS - 1]
        return first_token - self.start, (self.times[-1] - first_token) / STEPS


def plain_decode(model: Any) -> Callable[..., object]:
    """Returns `fb.generate` without speculation, which would gain from repeats in the text."""
    return partial(fb.generate, model, draft=None)


def time_ours(
    generate: Callable[..., object], ids: torch.Tensor, cache: fb.KVCache | None = None
) -> tuple[float, float]:
    """Times `generate`. A `cache` that holds the prompt is first cut back to before its last id."""
    if cache is not None:
        cache.crop(ids.shape[1] - 1 - cache.get_seq_length())
    options = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}
    options |= {} if cache is None else {"cache": cache}
    clock = _Clock()
    generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return clock.end()


def time_peer(peer: Peer, ids: torch.Tensor, kept: int = 0) -> tuple[float, float]:
    """Times greedy generation in llama.cpp, reusing the first `kept` tokens of its KV cache."""
    peer.truncate_cache(kept)
    tokens = ids[:, kept:].tolist()
    clock = _Clock()
    for _ in range(STEPS + 1):
        tokens = peer.forward(tokens).argmax(-1)[:, None].tolist()
        clock.put()
    return clock.end()


def divergence(reference: object, other: object) -> float:
    """Returns the mean KL divergence between two arrays of logits, in nats."""
    p, q = (torch.as_tensor(logits).log_softmax(-1) for logits in (reference, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def require_agreement(ours: torch.Tensor, theirs: object) -> None:
    """Raises unless the two engines give nearly the same logits."""
    if not (kl := divergence(ours, theirs)) < 0.05:
        raise AssertionError(f"the two disagree on the same weights: KL {kl:.3f}")


def short_context(
    ours: Mapping[str, Callable[..., object]],
    theirs: Mapping[str, Path],
    ids: torch.Tensor,
    turns: int,
) -> dict[Hashable, Speed]:
    """Times a prompt and the steps after it. llama.cpp's keys are a file's name and a setting."""
    rivals = {name: partial(time_ours, generate, ids) for name, generate in ours.items()}
    with ExitStack() as stack:
        for name, path in theirs.items():
            for setting in "flash", "no flash":
                peer = stack.enter_context(Peer(path, 2 * SHORT, *SETTINGS[setting]))
                rivals[name, setting] = partial(time_peer, peer, ids)
        times = median_phase_times(rivals, turns)
    return {name: Speed(ids.shape[1] / first, 1 / step) for name, (first, step) in times.items()}


def fastest(speeds: Mapping[Hashable, Speed], name: str, phase: str) -> tuple[float, str]:
    """Returns llama.cpp's best speed on a file in one phase, and the setting that gave it."""
    tried = (setting for setting in SETTINGS if (name, setting) in speeds)
    return max((getattr(speeds[name, setting], phase), setting) for setting in tried)


def long_context(
    model: Any, caches: tuple[str, ...], name: str, path: Path, ids: torch.Tensor, turns: int
) -> dict[Hashable, Speed]:
    """Times a long prompt and the steps after it, with each of our caches and their settings.

    The prompt is prefilled once, and the rivals take turns at each chunk of it.
    """
    length = ids.shape[1] - 1
    with ExitStack() as stack:
        ours = {format: fb.KVCache(model.config, format) for format in caches}
        peers = {
            (name, setting): stack.enter_context(Peer(path, length + SHORT, *options))
            for setting, options in SETTINGS.items()
        }
        seconds, logits = defaultdict(float), {}
        for chunk in ids[:, :length].split(_CHUNK, 1):
            for key in *ours, *peers:
                wait_until_idle()
                start = time.perf_counter()
                if key in ours:
                    logits[key] = model(chunk, cache=ours[key], logits_to_keep=1).logits[0]
                else:
                    logits[key] = peers[key].forward(chunk.tolist()).copy()
                seconds[key] += time.perf_counter() - start
        for each in logits.values():
            require_agreement(logits[caches[0]], each)
        rivals = {key: partial(time_ours, plain_decode(model), ids, c) for key, c in ours.items()}
        rivals |= {key: partial(time_peer, peer, ids, length) for key, peer in peers.items()}
        times = median_phase_times(rivals, turns)
    return {key: Speed(length / seconds[key], 1 / step) for key, (_, step) in times.items()}
