"""Compares loss and decode speed at a given file size with llama.cpp's best quantization."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import texts
import torch
import transformers
from generation import PROMPT, decode_times
from llama_peer import Peer, decode_gguf, quantize_gguf, require_fast_build
from timing import against, describe_machine, print_header, print_row, smollm, wikitext_file

import fewbits as fb


def quantize(*arguments: object) -> None:
    """Runs `fewbits quantize`, and keeps its output apart from the tables on stdout."""
    command = [sys.executable, "-m", "fewbits", "quantize", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


class Baseline:
    """A model that llama.cpp has quantized with an importance matrix, and its loss on each text."""

    def __init__(self, size: str, kind: str, scratch: Path, kinds_of_text: list[str]) -> None:
        self.size, self.kind, self.name = size, kind, smollm(size)
        self.path, self.folder = scratch / "peer.gguf", scratch / "ours"
        self.original = fb.load_model(self.name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        self.texts = {name: getattr(texts, name)(tokenizer) for name in kinds_of_text}
        quantize_gguf(self.original, kind, texts.prose(tokenizer, "valid", 32), self.path)
        peer, self.bytes = decode_gguf(self.path, self.original)
        self.losses = {n: fb.evaluate(peer, self.original, ids).kl for n, ids in self.texts.items()}

    def row(self, case: str, ours: str, theirs: str, ratio: float | None, target: str) -> None:
        factor = f"{ratio:.2f}x" if ratio else ""
        print_row(self.size, self.kind, case, ours, theirs, factor, target)

    def compare_size(
        self, size: object, prose_kl: float | None, kl_ratio: float | None, calibrated: bool = True
    ) -> None:
        """Quantizes the model with `--size`, and compares its size, loss and decode speed.

        `prose_kl` is the target KL on prose. Where that does not apply, `kl_ratio` is the target as
        a multiple of the baseline's KL.
        """
        options = ["--calibration", wikitext_file("valid")] if calibrated else []
        start = time.perf_counter()
        quantize(self.name, "-o", self.folder, "--overwrite", "--size", size, *options)
        seconds = time.perf_counter() - start
        model = fb.load_model(self.folder)
        saved = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        note = "" if calibrated else ", no file"
        case = f"`--size {size}`{note} ({seconds:.0f} s): MB"
        self.row(case, f"{saved / 1e6:.2f}", f"{self.bytes / 1e6:.2f}", None, "")
        for name, ids in self.texts.items():
            ours, theirs = fb.evaluate(model, self.original, ids).kl, self.losses[name]
            target = against(ours / theirs, kl_ratio, at_most=True)
            if prose_kl and name == "prose":
                target = "KL " + against(ours, prose_kl, at_most=True)
            self.row(f"KL on {name}", f"{ours:.4f}", f"{theirs:.4f}", ours / theirs, target)
        with Peer(self.path, 512) as peer:
            ours, theirs = decode_times(model, peer, self.texts["prose"][:1, :PROMPT], turns=7)
        rates = f"{1 / ours:.1f}", f"{1 / theirs:.1f}"
        self.row("generating, tokens/s", *rates, theirs / ours, against(theirs / ours, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["90MB", "104MB", "360M"])
    cases = parser.parse_args().cases
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    print_header("Model", "Peer", "Figure", "fewbits", "llama.cpp", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as scratch:
        if "90MB" in cases:
            baseline = Baseline("135M", "IQ4_NL", Path(scratch), ["prose", "code", "chat"])
            baseline.compare_size("90MB", 0.034, 0.7)
            baseline.compare_size("90MB", 0.05, None, calibrated=False)
        if "104MB" in cases:
            Baseline("135M", "Q4_K_M", Path(scratch), ["prose"]).compare_size("104MB", 0.015, None)
        if "360M" in cases:
            baseline = Baseline("360M", "Q4_K_M", Path(scratch), ["prose"])
            baseline.compare_size(baseline.bytes, None, 0.6)


if __name__ == "__main__":
    main()
