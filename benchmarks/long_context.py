"""Times prefill and decode in long contexts, beside the best setting of the better peer.

Prefilling 32,000 tokens would take each setting most of an hour. So a cache is made long by
repeating the keys and values of a short prompt, in every program alike.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ik_peer
import torch
from llama_peer import Peer
from peer_state import repeat_cache
from shapes import LONG_CONTEXT, files_of
from speeds import SETTINGS, our_rival, peer_rival, plain_decode, require_agreement, token_times
from tables import print_header, print_row, rate, ratio
from timing import wait_until_idle

import fewbits as fb

_SEED, _CHUNK, _LONG, _LONGEST = 256, 512, 4096, 32000
_MIDDLE = (_LONG - _CHUNK) // 2  # A chunk from here on takes the mean time of a prompt's chunks.


def _peers(path: Path) -> dict[str, Callable[[int], Any]]:
    """Returns what opens each setting, for a number of tokens."""
    peers = {
        f"llama.cpp, {name}": lambda tokens, name=name: Peer(path, tokens, *SETTINGS[name])
        for name in ("flash", "no flash", "Q8_0 cache")
    }
    for cache in ("F16", "Q8_0") if ik_peer.CHECKOUT else ():
        opener = partial(ik_peer.IkPeer, path, repack=True, cache=cache)
        peers[f"ik_llama.cpp, {cache} cache"] = opener
    return peers


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    wait_until_idle()
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _sweep(open_peer: Callable[[int], Any], ids: list[int]) -> list[float]:
    """Returns the seconds of the middle chunk, and of a step after each of the two lengths."""
    with open_peer(_LONGEST + _SEED) as peer:
        peer.forward(ids[:_SEED])
        repeat_cache(peer, _SEED, _MIDDLE)
        times = [_seconds(peer.forward, ids[:_CHUNK])]
        for length in _LONG, _LONGEST:
            repeat_cache(peer, _SEED, length)
            times.append(min(_seconds(peer.forward, ids[:1]) for _ in range(3)))
    return times


def _prefill(model: Any, peer: Any, ids: torch.Tensor) -> tuple[float, float]:
    """The two take turns at each chunk."""
    cache, ours, theirs = None, 0.0, 0.0
    for chunk in ids[:, :_LONG].split(_CHUNK, 1):
        wait_until_idle()
        start = time.perf_counter()
        output = model(chunk, cache=cache, logits_to_keep=1)
        ours, cache = ours + time.perf_counter() - start, output.cache
        wait_until_idle()
        start = time.perf_counter()
        logits = peer.forward(chunk[0].tolist())
        theirs += time.perf_counter() - start
    require_agreement(output.logits[0], logits)
    return _LONG / ours, _LONG / theirs


def _decode(model: Any, peer: Any, ids: torch.Tensor, length: int) -> tuple[float, float]:
    cache, ids = model(ids[:, :_SEED], logits_to_keep=1).cache, ids[:, : length + 1]
    for layer in cache.layers:
        layer._hold(tuple(x[..., :_SEED, :].tile(length // _SEED + 1, 1) for x in layer.stored))
        layer.length = length
    peer.forward(ids[0, :_SEED].tolist())
    repeat_cache(peer, _SEED, length)
    logits = model(ids[:, -1:], cache=cache).logits[0]
    require_agreement(logits, peer.forward(ids[0, -1:].tolist()))
    rivals = {"ours": our_rival(plain_decode(model), ids, cache), 0: peer_rival(peer, ids, length)}
    ours, theirs = token_times(rivals, turns=1 if length > _LONG else 3).values()
    return 1 / ours[1], 1 / theirs[1]


def main(keep: Path) -> None:
    folder, path = files_of(keep, LONG_CONTEXT)
    model, peers = fb.load_model(folder), _peers(path)
    ids = torch.randint(
        3, model.config.vocab_size, (1, _LONGEST + 1), generator=torch.manual_seed(0)
    )
    swept = {name: _sweep(opener, ids[0].tolist()) for name, opener in peers.items()}
    cases = {
        f"Prefill of {_LONG:,}": (_prefill, _LONG, _CHUNK),
        f"Decode after {_LONG:,}": (partial(_decode, length=_LONG), _LONG, 1),
        f"Decode after {_LONGEST:,}": (partial(_decode, length=_LONGEST), _LONGEST, 1),
    }
    print_header(
        "Case",
        "fewbits",
        "The better peer",
        "Its setting",
        "Ratio",
        "llama.cpp's best in the sweep",
    )
    for index, (case, (measure, length, tokens)) in enumerate(cases.items()):
        best = min(swept, key=lambda name: swept[name][index])
        with peers[best](length + _SEED) as peer:
            ours, theirs = measure(model, peer, ids)
        original = min(x[index] for name, x in swept.items() if name.startswith("llama.cpp"))
        print_row(
            case, rate(ours), rate(theirs), best, ratio(ours, theirs), rate(tokens / original)
        )
