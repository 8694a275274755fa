"""Times a file from llama.cpp's own quantizer, as fewbits runs it and as llama.cpp does."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from architectures import load
from generation import PROMPT, divergence, time_ours, time_peer
from llama_peer import Peer, require_fast_build, write_gguf
from peer_files import quantize_file, tensor_bytes
from timing import against, describe_machine, median_phase_times, print_header, print_row, smollm

import fewbits as fb
from fewbits.inference.fused_forward import describe_path

MODELS = {
    "pythia": "EleutherAI/pythia-160m",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm": smollm("1.7B"),
}
CHECKED = 64  # the tokens whose logits are compared


def prepare(label: str, folder: Path, kind: str) -> None:
    """Writes llama.cpp's file, the prompt, and the float model's logits."""
    (model, ids), wide = load(MODELS[label]), folder / "wide.gguf"
    exact = model(ids[:, :CHECKED]).logits[0]
    write_gguf(model, wide)
    quantize_file(wide, folder / "partial.gguf", kind)
    wide.unlink()
    torch.save((ids, exact), folder / "inputs.pt")
    (folder / "partial.gguf").rename(folder / f"{kind}.gguf")


def compare(label: str, path: Path, turns: int) -> None:
    model = fb.load_model(path, compute="auto")
    ids, exact = torch.load(path.with_name("inputs.pt"))
    assert describe_path(model) == "fused blocks"
    with ExitStack() as stack:
        peers = [stack.enter_context(Peer(path, 512, flash=flash)) for flash in (True, False)]
        losses = [
            divergence(exact, model(ids[:, :CHECKED]).logits[0]),
            divergence(exact, peers[0].forward(ids[:, :CHECKED].tolist(), all_logits=True)),
        ]
        if not losses[0] < 1.25 * losses[1] + 0.01:
            raise AssertionError(f"fewbits loses more than llama.cpp on its file: KL {losses}")
        rivals = {}
        for prompt in ids, ids[:, :8]:
            tokens = prompt.shape[1]
            rivals[tokens, "ours"] = partial(
                time_ours, partial(fb.generate, model, draft=None), prompt
            )
            rivals |= {(tokens, i): partial(time_peer, p, prompt) for i, p in enumerate(peers)}
        times = median_phase_times(rivals, turns)

    # The weights are tiled by now, so their size includes any padding.
    ours, theirs = sum(p.nbytes for p in model.parameters()), tensor_bytes(path)
    sizes = f"{ours / 1e6:.1f}", *[f"{theirs / 1e6:.1f}"] * 2, f"{ours / theirs:.3f}x"
    print_row(label, "weights, MB", *sizes, against(ours / theirs, 1.05, at_most=True))
    for case, tokens, phase, target in (
        (f"prefill of {PROMPT}", PROMPT, 0, 1.4),
        ("decode after 8", 8, 1, 1.15),
        (f"decode after {PROMPT}", PROMPT, 1, 1.15),
    ):
        rates = [(1 if phase else tokens) / times[tokens, side][phase] for side in ("ours", 0, 1)]
        ratio = rates[0] / max(rates[1:])
        cells = *(f"{rate:.1f}" for rate in rates), f"{ratio:.2f}x", against(ratio, target)
        print_row(label, f"{case}, tokens/s", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*MODELS], choices=MODELS)
    parser.add_argument("--kind", default="Q4_K_M", help="one of llama.cpp's mixtures")
    parser.add_argument("--turns", type=int, default=5, help="0 only writes the files")
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the files for later runs"
    )
    arguments = parser.parse_args()
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    sides = "fewbits", "llama.cpp, flash attention", "llama.cpp, without"
    print_header("Model", "Case", *sides, "Ratio", "Target")
    for label in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(arguments.keep or scratch, label, f"{arguments.kind}.gguf")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                prepare(label, path.parent, arguments.kind)
            if arguments.turns:
                compare(label, path, arguments.turns)


if __name__ == "__main__":
    main()
