"""Times hybrids, latent attention and many small experts beside llama.cpp and ik_llama.cpp."""

from contextlib import ExitStack
from pathlib import Path

import ik_peer
import torch
from llama_peer import Peer
from shapes import SHAPES, files_of
from speeds import (
    SETTINGS,
    SHORT,
    SHORT_SETTINGS,
    after_first,
    our_rival,
    peer_rival,
    plain_decode,
    require_agreement,
    token_times,
)
from tables import print_header, print_row, rate, ratio

import fewbits as fb
from fewbits.inference.adapter import describe_path

_THEIRS, _FORK = "llama.cpp", "ik_llama.cpp"
_TURNS = 5
# A random router has near ties, which rounded activations break in other ways. With 256 experts,
# that alone puts each of the three programs about 0.05 from float32 arithmetic.
_MOST_KL = 0.1


def _row(keep: Path, name: str) -> list[str]:
    folder, path = files_of(keep, name)
    model = fb.load_model(folder)
    assert describe_path(model) == "fused blocks"
    ids = torch.randint(3, model.config.vocab_size, (1, SHORT), generator=torch.manual_seed(0))
    ours = after_first(model(ids[:, :64]).logits[0])
    rivals, absence = {("fewbits", ""): our_rival(plain_decode(model), ids)}, "no build given"

    def enter(key: tuple[str, str], peer: Peer | ik_peer.IkPeer) -> None:
        theirs = after_first(peer.forward(ids[0, :64].tolist(), all_logits=True))
        require_agreement(ours, theirs, _MOST_KL)
        rivals[key] = peer_rival(peer, ids)

    with ExitStack() as stack:
        for setting in SHORT_SETTINGS:
            enter(
                (_THEIRS, setting), stack.enter_context(Peer(path, 2 * SHORT, *SETTINGS[setting]))
            )
        for setting in ("repack", "no repack") if ik_peer.CHECKOUT else ():
            try:
                peer = ik_peer.IkPeer(path, 2 * SHORT, setting == "repack")
                enter((_FORK, setting), stack.enter_context(peer))
            except ValueError as error:
                absence = str(error)
        times = token_times(rivals, _TURNS)
    cells, best = [], {}
    for engine in "fewbits", _THEIRS, _FORK:
        own = [
            (SHORT / first, 1 / step) for key, (first, step) in times.items() if key[0] == engine
        ]
        best[engine] = [*map(max, zip(*own, strict=True))] or [0, 0]
        cells.append(" / ".join(map(rate, best[engine])) if own else absence)
    better = map(max, best[_THEIRS], best[_FORK])
    return [*cells, " / ".join(map(ratio, best["fewbits"], better))]


def main(keep: Path) -> None:
    print_header("Shape", "fewbits", _THEIRS, _FORK, "Ratio to the better")
    for name in SHAPES:
        print_row(name, *_row(keep, name))
