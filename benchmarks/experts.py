"""Runs the default `fewbits quantize` on a mixture of experts, beside llama.cpp's Q4_K_M."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from architectures import MODELS
from generation import divergence
from llama_peer import Peer, quantize_gguf, require_fast_build
from main_job import quantize
from peer_files import tensor_bytes
from timing import against, describe_machine, print_header, print_row, wikitext

import fewbits as fb

NAME = MODELS["granite"][0]


def windows(split: str, count: int) -> torch.Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(wikitext(split), verbose=False).input_ids
    return torch.tensor(ids[: count * 512]).view(count, 512)


def peer_losses(folder: Path, tests: torch.Tensor, calibration_windows: int) -> None:
    """Saves the original's logits, and the size and KL of llama.cpp's file."""
    original, path = fb.load_model(NAME), folder / "Q4_K_M.gguf"
    exact = [original(window[None]).logits[0] for window in tests]
    quantize_gguf(original, "Q4_K_M", windows("valid", calibration_windows), path)
    kl = 0.0
    with Peer(path, 512) as peer:
        for window, expected in zip(tests, exact, strict=True):
            peer.truncate_cache(0)
            kl += divergence(expected, peer.forward([window.tolist()], all_logits=True)) / len(
                tests
            )
    torch.save((exact, tensor_bytes(path), kl), folder / "peer.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the files for later runs"
    )
    parser.add_argument("--windows", type=int, default=32, help="for llama.cpp's importance matrix")
    parser.add_argument("--peer-only", action="store_true")
    arguments = parser.parse_args()
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder, tests = arguments.keep or Path(scratch), windows("test", 8)
        folder.mkdir(exist_ok=True)
        if not arguments.peer_only:
            _, seconds, peak = quantize(NAME, folder / "ours")
        if not (folder / "peer.pt").exists():
            peer_losses(folder, tests, arguments.windows)
        if arguments.peer_only:
            return
        (exact, peer_bytes, peer_kl), model = (
            torch.load(folder / "peer.pt"),
            fb.load_model(folder / "ours"),
        )
        kl = sum(map(divergence, exact, (model(each[None]).logits[0] for each in tests))) / len(
            tests
        )
        size = (folder / "ours/model.safetensors").stat().st_size
    print_header("Figure", "fewbits", "llama.cpp", "Target")
    print_row(
        "The whole command, minutes", f"{seconds / 60:.1f}", "", against(seconds / 60, 12, True)
    )
    print_row("Its peak memory, GB", f"{peak:.2f}", "", against(peak, 4, True))
    print_row("MB", f"{size / 1e6:.0f}", f"{peer_bytes / 1e6:.0f}", "")
    print_row("KL", f"{kl:.4f}", f"{peer_kl:.4f}", "")
    print_row("KL / llama.cpp's", f"{kl / peer_kl:.2f}x", "", against(kl / peer_kl, 0.6, True))


if __name__ == "__main__":
    main()
