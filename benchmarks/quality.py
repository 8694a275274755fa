"""The loss for a given size, beside llama.cpp's best; and the speed of those models."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import texts
import torch
import transformers
from generation import PROMPT, divergence, time_ours, time_peer
from llama_peer import Peer, decode_gguf, quantize_gguf, require_fast_build
from timing import (
    against,
    describe_machine,
    median_results,
    print_header,
    print_row,
    wikitext_file,
)

import fewbits as fb


def quantize(*arguments: object) -> None:
    command = [sys.executable, "-m", "fewbits", "quantize", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


class Contest:
    """One model, as llama.cpp quantizes it with an importance matrix."""

    def __init__(self, size: str, kind: str, scratch: Path, kinds_of_text: list[str]) -> None:
        self.size, self.kind, self.name = size, kind, f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        self.path, self.folder = scratch / "peer.gguf", scratch / "ours"
        self.original = fb.load_model(self.name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        self.texts = {name: getattr(texts, name)(tokenizer) for name in kinds_of_text}
        quantize_gguf(self.original, kind, texts.prose(tokenizer, "valid", 32), self.path)
        peer, self.bytes = decode_gguf(self.path, self.original)
        self.losses = {n: fb.evaluate(peer, self.original, ids).kl for n, ids in self.texts.items()}

    def row(self, case: str, ours: str, theirs: str, ratio: float | None, target: str) -> None:
        print_row(
            self.size, self.kind, case, ours, theirs, f"{ratio:.2f}x" if ratio else "", target
        )

    def export(self) -> None:
        """Our GGUF beside llama.cpp's own, both run by llama.cpp."""
        path = self.path.with_name("ours.gguf")
        quantize(self.name, "--to", "gguf", "-o", path, "--calibration", wikitext_file("valid"))
        sizes = (f"{file.stat().st_size / 1e6:.2f}" for file in (path, self.path))
        self.row("`--to gguf`: the file, MB", *sizes, None, "")
        for name, ids in self.texts.items():
            ours, theirs = (self._loss_in_peer(file, ids) for file in (path, self.path))
            target = against(ours / theirs, 0.7 if name == "prose" else None, at_most=True)
            case = f"KL on {name}, run by llama.cpp"
            self.row(case, f"{ours:.4f}", f"{theirs:.4f}", ours / theirs, target)

    def _loss_in_peer(self, path: Path, ids: torch.Tensor) -> float:
        losses = []
        with Peer(path, ids.shape[1]) as peer:
            for window in ids.split(1):
                peer.keep(0)
                losses.append(
                    divergence(self.original(window).logits[0], peer.read(window.tolist(), True))
                )
        return sum(losses) / len(losses)

    def enter(
        self, size: object, kl: float | None, ratio: float | None, calibrated: bool = True
    ) -> None:
        """`kl` is the target on prose, and `ratio` that on all else."""
        options = ["--calibration", wikitext_file("valid")] if calibrated else []
        start = time.perf_counter()
        quantize(self.name, "-o", self.folder, "--overwrite", "--size", size, *options)
        seconds, model = time.perf_counter() - start, fb.load_model(self.folder)
        saved = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        case = f"`--size {size}`{'' if calibrated else ', no file'} ({seconds:.0f} s): MB"
        self.row(case, f"{saved / 1e6:.2f}", f"{self.bytes / 1e6:.2f}", None, "")
        for name, ids in self.texts.items():
            ours, theirs = fb.evaluate(model, self.original, ids).kl, self.losses[name]
            target = against(ours / theirs, ratio, at_most=True)
            if kl and name == "prose":
                target = "KL " + against(ours, kl, at_most=True)
            self.row(f"KL on {name}", f"{ours:.4f}", f"{theirs:.4f}", ours / theirs, target)
        ids = self.texts["prose"][:1, :PROMPT]
        with Peer(self.path, 512) as peer:
            rivals = {
                "ours": partial(time_ours, partial(fb.generate, model), ids),
                "peer": partial(time_peer, peer, ids),
            }
            ours, theirs = (step for _, step in median_results(rivals, 7).values())
        rates = f"{1 / ours:.1f}", f"{1 / theirs:.1f}"
        self.row("generating, tokens/s", *rates, theirs / ours, against(theirs / ours, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["90MB", "104MB", "360M", "gguf"])
    cases = parser.parse_args().cases
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    print_header("Model", "Peer", "Figure", "fewbits", "llama.cpp", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as scratch:
        if "90MB" in cases:
            contest = Contest("135M", "IQ4_NL", Path(scratch), ["prose", "code", "chat"])
            contest.enter("90MB", 0.034, 0.7)
            contest.enter("90MB", 0.05, None, calibrated=False)
        if "104MB" in cases:
            Contest("135M", "Q4_K_M", Path(scratch), ["prose"]).enter("104MB", 0.015, None)
        if "360M" in cases:
            contest = Contest("360M", "Q4_K_M", Path(scratch), ["prose"])
            contest.enter(contest.bytes, None, 0.6)
        if "gguf" in cases:
            Contest("135M", "IQ4_NL", Path(scratch), ["prose", "code", "chat"]).export()


if __name__ == "__main__":
    main()
