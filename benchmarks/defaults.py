"""Sets the model that `quantize` makes with no options beside the Q4_K_M that people download."""

from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import ik_peer
from llama_peer import Peer
from model_files import TEXTS, ModelFiles
from models import GRANITE, LARGE, SMOLLM3
from speeds import (
    SETTINGS,
    SHORT,
    SHORT_SETTINGS,
    after_first,
    divergence,
    our_rival,
    peer_rival,
    plain_decode,
    token_times,
)
from tables import print_header, print_row, rate, ratio

import fewbits as fb

_OURS, _UNIFORM, _THEIRS, _FORK = "fewbits", "fewbits, `iq4`", "llama.cpp", "ik_llama.cpp"
_MOST_KL = 0.3  # from the original. Far more than that would mean that a peer ran another model.


def _speeds(files: ModelFiles, folder: Path, file: Path) -> dict[str, list[float]]:
    """Returns each engine's prefill and decode, each at its fastest setting."""
    ids = files.ids("prose", 0)[:, :SHORT]
    folders = {_OURS: folder}
    if files.name != SMOLLM3:  # One dense model is enough to compare the kernels.
        folders[_UNIFORM] = files.ours("--weights iq4 --method nearest", False)
    rivals = {(k, ""): our_rival(plain_decode(fb.load_model(x)), ids) for k, x in folders.items()}
    peers = {(_THEIRS, k): Peer(file, 2 * SHORT, *SETTINGS[k]) for k in SHORT_SETTINGS}
    for repacks in (True, False) if ik_peer.CHECKOUT else ():
        peers[_FORK, repacks] = ik_peer.IkPeer(file, 2 * SHORT, repacks)
    expected = files.reference("prose", 0)[:64]
    with ExitStack() as stack:
        for key, peer in peers.items():
            logits = stack.enter_context(peer).forward(ids[0, :64].tolist(), all_logits=True)
            if (kl := divergence(after_first(expected), after_first(logits))) < _MOST_KL:
                rivals[key] = peer_rival(peer, ids)
            elif key[0] == _THEIRS:
                raise AssertionError(f"{key} does not run the same model: KL {kl:.1f}")
        times = token_times(rivals, turns=3)
    best: dict[str, list[float]] = {}
    for (engine, _), (first, step) in times.items():
        best[engine] = [*map(max, best.get(engine, [0, 0]), [SHORT / first, 1 / step])]
    return best


def main(keep: Path) -> None:
    losses = (f"KL, {text}" for text in TEXTS)
    print_header("Model", "Run by", "MB", *losses, "Mean KL", "Prefill", "Decode")
    for name in LARGE, GRANITE, SMOLLM3:
        files = ModelFiles(keep, name)
        paths = {_OURS: files.ours("", calibrated=False), _THEIRS: files.theirs("Q4_K_M")}
        scores = {engine: files.score(path) for engine, path in paths.items()}
        figures = {k: [x.bytes / 1e6, *x.losses, fmean(x.losses)] for k, x in scores.items()}
        files.free_original()
        speeds = _speeds(files, *paths.values())
        for engine, own in speeds.items():
            size, *kls = figures.get(engine, [0] * (len(TEXTS) + 2))
            cells = (f"{size:.0f}", *(f"{kl:.4f}" for kl in kls)) if size else [""] * (len(kls) + 1)
            print_row(name if engine == _OURS else "", engine, *cells, *map(rate, own))
        if ik_peer.CHECKOUT and _FORK not in speeds:
            print_row("", _FORK, *[""] * (len(TEXTS) + 2), "wrong logits", "")
        better = map(max, speeds[_THEIRS], speeds.get(_FORK, [0, 0]))
        shares = (
            ratio(*pair, lower_is_better=True) for pair in zip(*figures.values(), strict=True)
        )
        print_row("", "Ratio to the better peer", *shares, *map(ratio, speeds[_OURS], better))
