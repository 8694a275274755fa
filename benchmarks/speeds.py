"""Times prefill and decode in fewbits and in llama.cpp, in turns, with a sweep of its settings."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from greenlet import greenlet
from llama_peer import Peer

import fewbits as fb

FEW, SHORT, STEPS = 8, 256, 24
# llama.cpp's cache type, and whether flash attention and the repacking of weights are on. A
# quantized cache needs flash attention. Without repacking, some K-quants prefill faster.
SETTINGS = {
    "flash": ("F16", True, True),
    "no flash": ("F16", False, True),
    "no repack": ("F16", True, False),
    "Q8_0 cache": ("Q8_0", True, True),
}
SHORT_SETTINGS = "flash", "no flash", "no repack"
_BURST = 4


class Speed(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


Rival = Callable[[Any], object]  # It generates STEPS + 1 tokens, and gives each to a streamer.


class _Paused:
    """Runs a rival in a greenlet. As its streamer, it pauses the rival after each token."""

    def __init__(self, rival: Rival) -> None:
        self._greenlet, self._has_prompt = greenlet(partial(rival, self)), False

    def put(self, _: object = None) -> None:
        if self._has_prompt:  # A streamer's first call has the prompt.
            self._greenlet.parent.switch()
        self._has_prompt = True

    def end(self) -> None:
        pass

    def next_token_seconds(self) -> float:
        start = time.perf_counter()
        self._greenlet.switch()
        assert not self._greenlet.dead
        return time.perf_counter() - start

    def finish(self) -> None:
        self._greenlet.switch()
        assert self._greenlet.dead


def token_times(rivals: Mapping[Hashable, Rival], turns: int) -> dict[Hashable, list[float]]:
    """Returns each rival's median seconds until its first token, and for a later one.

    The rivals alternate every few tokens, because a shared machine's memory can change its speed
    within a second.
    """
    first, later = defaultdict(list), defaultdict(list)
    for _ in range(turns):
        running = {name: _Paused(rival) for name, rival in rivals.items()}
        for name, each in running.items():
            first[name].append(each.next_token_seconds())
        for _ in range(STEPS // _BURST):
            for name, each in running.items():
                later[name] += [each.next_token_seconds() for _ in range(_BURST)]
        for each in reversed(running.values()):  # They leave torch's modes as they entered them.
            each.finish()
    return {name: [median(first[name]), median(later[name])] for name in rivals}


def plain_decode(model: Any) -> Callable[..., object]:
    """Returns `fb.generate` without speculation, which would gain from repeats in the text."""
    return partial(fb.generate, model, draft=None)


def our_rival(
    generate: Callable[..., object], ids: torch.Tensor, cache: fb.KVCache | None = None
) -> Rival:
    """A `cache` that holds the prompt is cut back to before the last id, and reused."""
    options = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}

    def run(streamer: Any) -> None:
        if cache is not None:
            cache.crop(ids.shape[1] - 1 - cache.get_seq_length())
            options["cache"] = cache
        generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)

    return run


def peer_rival(peer: Peer, ids: torch.Tensor, kept: int = 0) -> Rival:
    """Decodes greedily in llama.cpp, reusing the first `kept` tokens of its KV cache."""

    def run(streamer: Any) -> None:
        peer.truncate_cache(kept)
        streamer.put(tokens := ids[0, kept:].tolist())
        for _ in range(STEPS + 1):
            streamer.put(tokens := peer.forward(tokens).argmax(-1).tolist())

    return run


def divergence(reference: object, other: object) -> float:
    """Returns the mean KL divergence between two arrays of logits, in nats."""
    p, q = (torch.as_tensor(logits).log_softmax(-1) for logits in (reference, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def after_first(logits: Any) -> Any:
    """Drops the logits of a window's first token, from which no real prompt is continued.

    They are so sensitive to rounding in some models that they would swamp a mean.
    """
    return logits[1:]


def require_agreement(ours: torch.Tensor, theirs: object, most: float = 0.03) -> None:
    """Raises unless the two engines give nearly the same logits."""
    if not (kl := divergence(ours, theirs)) < most:
        raise AssertionError(f"the two disagree on the same weights: KL {kl:.3f}")


def short_context(
    ours: Mapping[str, Callable[..., object]],
    theirs: Mapping[str, Path],
    ids: torch.Tensor,
    turns: int,
) -> dict[Hashable, Speed]:
    """Times a prompt and the steps after it. llama.cpp's keys are a file's name and a setting."""
    rivals = {name: our_rival(generate, ids) for name, generate in ours.items()}
    with ExitStack() as stack:
        for name, path in theirs.items():
            for setting in SHORT_SETTINGS:
                peer = stack.enter_context(Peer(path, 2 * SHORT, *SETTINGS[setting]))
                rivals[name, setting] = peer_rival(peer, ids)
        times = token_times(rivals, turns)
    return {name: Speed(ids.shape[1] / first, 1 / step) for name, (first, step) in times.items()}


def fastest(speeds: Mapping[Hashable, Speed], name: str, phase: str) -> tuple[float, str]:
    """Returns llama.cpp's best speed on a file in one phase, and the setting that gave it."""
    tried = (setting for setting in SETTINGS if (name, setting) in speeds)
    return max((getattr(speeds[name, setting], phase), setting) for setting in tried)
