"""Compares our GGUF files with those of llama.cpp's own quantizer, running both in llama.cpp.

Their importance matrix and our calibration come from the same windows of WikiText-2. The loss is
the KL divergence from the float32 original, and sizes count the tensors without the tokenizer.
"""

import argparse
import hashlib
import json
import shlex
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import texts
import torch
import transformers
from generation import PROMPT, divergence, time_peer
from llama_peer import Peer, require_fast_build, write_gguf
from peer_files import importance_matrix, quantize_file, tensor_bytes
from processes import python
from timing import (
    against,
    describe_machine,
    median_phase_times,
    print_header,
    print_row,
    wikitext_file,
)

import fewbits as fb
from fewbits.numeric.mixtures import MIXTURES
from fewbits.utils.files import staged

TEXTS = {"prose": 8, "code": 4, "chat": 4}  # with the usual number of windows
# For each way to calibrate, the most that our KL may be on each text, as a multiple of theirs.
TARGETS = {"text": (0.5, 0.7, 0.7), "none": (0.7, 0.7, 0.7)}


class Score(NamedTuple):
    path: Path
    bytes: int
    losses: list[float]  # on each text


class Folder:
    """Makes each slow thing for one model when it is first needed, and keeps it in a file."""

    def __init__(
        self, path: Path, model: str | None, windows: dict[str, int], calibration_windows: int
    ) -> None:
        self.path, self.windows = path, windows
        self.calibration_windows = self._json("calibration-windows", lambda: calibration_windows)
        if calibration_windows != self.calibration_windows:
            raise SystemExit(f"{path} is calibrated on {self.calibration_windows} windows")
        self.model = self._json("model", lambda: model or "EleutherAI/pythia-160m")
        if model and model != self.model:
            raise SystemExit(f"{path} holds the files of {self.model}; give another folder")

    def _file(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.path / name).exists():
            print(f"Making {path}", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged(path, overwrite=True) as temporary:
                write(temporary)
        return path

    def _json(self, name: str, make: Callable[[], object]) -> Any:
        path = self._file(f"{name}.json", lambda path: path.write_text(json.dumps(make())))
        return json.loads(path.read_text())

    def _torch(self, name: str, make: Callable[[], object]) -> Any:
        return torch.load(self._file(f"{name}.pt", lambda path: torch.save(make(), path)))

    @cached_property
    def _original(self) -> Any:
        return fb.load_model(self.model)

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def ids(self, text: str, window: int) -> torch.Tensor:
        makers = {
            "prose": lambda: texts.prose(self._tokenizer, windows=64),
            "code": lambda: texts.code(self._tokenizer),
            "chat": lambda: texts.chat(self._tokenizer, self._json("replies", texts.write_replies)),
        }
        if window >= len(every := self._torch(f"references/{text}", makers[text])):
            raise SystemExit(f"there are only {len(every)} windows of {text}")
        return every[window][None]

    def _reference(self, text: str, window: int) -> torch.Tensor:
        """Returns the original's logits. Less their largest, they lose little in float16."""

        def make() -> torch.Tensor:
            logits = self._original(self.ids(text, window), use_cache=False).logits[0]
            return (logits - logits.amax(-1, keepdim=True)).clamp(min=-1e4).half()

        return self._torch(f"references/{text}-{window}", make).float()

    def _write_wide(self, path: Path) -> None:
        write_gguf(self._original, path)
        with Peer(path, texts.WINDOW) as peer:
            logits = peer.forward(self.ids("prose", 0)[:, :64].tolist(), all_logits=True)
            if not (kl := divergence(self._reference("prose", 0)[:64], logits)) < 0.05:
                raise AssertionError(f"the float file is not the same model: KL {kl:.3f}")

    def prepare(self) -> tuple[Path, dict[str, torch.Tensor]]:
        """Does all that needs the original, and returns the float file and importance matrix."""
        for text, count in self.windows.items():
            for window in range(count):
                self._reference(text, window)
        wide = self._file("wide.gguf", self._write_wide)
        windows = partial(texts.prose, split="valid", windows=self.calibration_windows)
        importance = self._torch(
            "importance", lambda: importance_matrix(self._original, windows(self._tokenizer))
        )
        vars(self).pop("_original", None)
        return wide, importance

    def theirs(self, mixture: str) -> Path:
        def write(path: Path) -> None:
            wide, importance = self.prepare()
            quantize_file(wide, path, mixture, importance)

        return self._file(f"theirs/{mixture}.gguf", write)

    def ours(self, mixture: str, calibration: str, more: str, again: bool) -> tuple[Path, float]:
        """Runs `fewbits quantize`, and returns its file and the KL that it reports on prose."""
        options = ["--size", mixture, "--text", wikitext_file("test")]
        options += "--max-tokens", self.windows["prose"] * texts.WINDOW
        if calibration == "text":
            options += "--calibration", wikitext_file("valid")
            options += "--calibration-tokens", self.calibration_windows * texts.WINDOW
        options += shlex.split(more)
        name = f"ours/{mixture}-{calibration}-{_digest(more, self.windows['prose'])}"
        path = self.path / f"{name}.gguf"
        if again or not path.exists():
            path.with_suffix(".json").unlink(missing_ok=True)
        command = "-m", "fewbits", "quantize", self.model, "--to", "gguf", "--json", "--overwrite"
        report = self._json(name, lambda: json.loads(python(*command, "-o", path, *options)))
        return path, report["kl"]

    def score(self, path: Path) -> Score:
        """Runs a file in llama.cpp on the windows of each text."""
        status = path.stat()
        name = f"scores/{path.stem}-{_digest(status.st_size, status.st_mtime_ns)}"

        def loss(text: str, count: int) -> float:
            total = 0.0
            with Peer(path, texts.WINDOW) as peer:
                for window in range(count):
                    peer.truncate_cache(0)
                    logits = peer.forward(self.ids(text, window).tolist(), all_logits=True)
                    total += divergence(self._reference(text, window), logits)
            return total / count

        size = self._json(f"{name}-bytes", partial(tensor_bytes, path))
        losses = [
            self._json(f"{name}-{text}-{count}", partial(loss, text, count))
            for text, count in self.windows.items()
        ]
        return Score(path, size, losses)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def speed_ratios(ours: Path, theirs: Path, ids: torch.Tensor) -> list[float]:
    """Returns the speed of our file over that of theirs, in prefill and in decode."""
    with ExitStack() as stack:
        peers = {name: stack.enter_context(Peer(name, texts.WINDOW)) for name in (ours, theirs)}
        rivals = {name: partial(time_peer, peer, ids[:, :PROMPT]) for name, peer in peers.items()}
        times = median_phase_times(rivals, turns=7)
    return [their / our for our, their in zip(times[ours], times[theirs], strict=True)]


def print_theirs(mixture: str, theirs: Score) -> None:
    losses = (f"{loss:.4f}" for loss in theirs.losses)
    print_row(mixture, "llama.cpp's", f"{theirs.bytes / 1e6:.2f}", *losses, "", "", "")


def print_ours(
    label: str,
    ours: Score,
    theirs: Score,
    targets: tuple[float | None, ...],
    reported: float | None,
    prompt: torch.Tensor | None,
) -> None:
    """Prints a file's row, with each figure's ratio to theirs. With a `prompt`, both are timed."""
    cells = [f"{ours.bytes / 1e6:.2f}, {ours.bytes / theirs.bytes:.3f}x"]
    for our, their, target in zip(ours.losses, theirs.losses, targets, strict=True):
        cells.append(f"{our:.4f}, {our / their:.2f}x {against(our / their, target, True)}".strip())
    if reported is None:
        cells.append("")
    else:
        ratio = reported / ours.losses[0]
        cells.append(f"{reported:.4f}, {ratio:.2f}x" + " **missed**" * (abs(ratio - 1) > 0.1))
    ratios = [] if prompt is None else speed_ratios(ours.path, theirs.path, prompt)
    speeds = [f"{ratio:.2f}x {against(ratio, 0.95)}" for ratio in ratios]
    print_row("", label, *cells, *(speeds or ["", ""]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="default: that of the --keep folder, or else pythia-160m")
    add("--mixtures", nargs="+", choices=MIXTURES, metavar="NAME", type=str.upper)
    add("--calibration", nargs="*", choices=TARGETS, default=[*TARGETS], help="empty: only theirs")
    for text, count in TEXTS.items():
        add(f"--{text}", type=int, default=count, metavar="N", help=f"windows; default: {count}")
    add("--calibration-windows", type=int, default=16, metavar="N", help="for both sides")
    add("--options", default="", help="more options for fewbits quantize, as one string")
    add("--speed", action="store_true", help="also time our file against theirs")
    add("--keep", type=Path, metavar="FOLDER", help="keep all that is slow here, for later runs")
    add("--again", action="store_true", help="make our files again, though they are kept")
    add("--measure", type=Path, nargs="+", metavar="FILE.gguf", help="score these, and make none")
    arguments = parser.parse_args()
    if min(getattr(arguments, text) for text in TEXTS) < 1:
        parser.error("each text needs at least one window")
    for path in arguments.measure or []:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        windows = {text: getattr(arguments, text) for text in TEXTS}
        path = arguments.keep or Path(scratch)
        folder = Folder(path, arguments.model, windows, arguments.calibration_windows)
        mixtures = arguments.mixtures or ["Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"]
        prompt = folder.ids("prose", 0) if arguments.speed else None
        print(f"{folder.model}\n")
        losses = (f"KL on {text}" for text in TEXTS)
        print_header("Size", "File", "MB", *losses, "Our report's KL", "Prefill", "Decode")
        if arguments.measure:
            kept = [path.stem for path in folder.path.glob("theirs/*.gguf")]
            files = {name: folder.theirs(name) for name in arguments.mixtures or kept or mixtures}
            for ours in map(folder.score, arguments.measure):
                nearest = min(files, key=lambda name: abs(files[name].stat().st_size - ours.bytes))
                print_theirs(nearest, theirs := folder.score(files[nearest]))
                print_ours(ours.path.name, ours, theirs, (None,) * len(TEXTS), None, prompt)
            return
        for mixture in mixtures:
            print_theirs(mixture, theirs := folder.score(folder.theirs(mixture)))
            for mode in arguments.calibration:
                path, reported = folder.ours(mixture, mode, arguments.options, arguments.again)
                label = "ours, same text" if mode == "text" else "ours, no text"
                print_ours(label, folder.score(path), theirs, TARGETS[mode], reported, prompt)


if __name__ == "__main__":
    main()
