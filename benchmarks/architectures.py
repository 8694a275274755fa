"""Times architectures other than Llama against llama.cpp's Q4_0, at the same size."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from generation import PROMPT, divergence, time_ours, time_peer
from llama_peer import Peer, require_fast_build, write_gguf
from peer_files import quantize_file, tensor_bytes
from timing import against, describe_machine, median_phase_times, print_header, print_row, wikitext

import fewbits as fb
from fewbits.inference.fused_forward import describe_path

# Each model has the format of its embeddings that brings it to the size of llama.cpp's file.
MODELS = {
    "gpt2": ("openai-community/gpt2", "int6:g32"),
    "pythia": ("EleutherAI/pythia-160m", "int6:g32"),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "int6:g32"),
    "gemma3": (None, "int8:g32"),
}
GEMMA3_1B = {
    "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512,
    "query_pre_attn_scalar": 256, "max_position_embeddings": 32768,
}  # fmt: skip


def load(name: str | None) -> tuple[Any, torch.Tensor]:
    """Returns a float model and a prompt. Without a name, it is a Gemma 3 with random weights."""
    if name is None:
        torch.manual_seed(0)
        model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**GEMMA3_1B)).eval()
        return model, torch.randint(3, 262144, (1, PROMPT))
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        wikitext()[:9000], verbose=False
    ).input_ids
    return fb.load_model(name), torch.tensor([ids[:PROMPT]])


def prepare(label: str, folder: Path) -> None:
    """Writes both sides' files, and checks that llama.cpp's describes the same model."""
    (name, embeddings), wide = MODELS[label], folder / "wide.gguf"
    model, ids = load(name)
    exact = model(ids[:, :64]).logits[0]
    write_gguf(model, wide)
    with Peer(wide, 512) as peer:
        if (
            not (kl := divergence(exact, peer.forward(ids[:, :64].tolist(), all_logits=True)))
            < 0.05
        ):
            raise AssertionError(f"llama.cpp's float file is another model: KL {kl:.3f}")
    quantize_file(wide, folder / "Q4_0.gguf", "Q4_0")
    wide.unlink()
    # llama.cpp gives an untied head more bits than the embeddings, and keeps GPT-2's positions.
    overrides = {"lm_head": embeddings, "*.embed_in": "int4:g32"} if label == "pythia" else {}
    overrides |= {"*.wpe": None} if label == "gpt2" else {}
    recipe = fb.Recipe("int4:g32", embeddings, overrides=overrides)
    fb.save_model(fb.quantize_model(model, recipe, "nearest"), folder / "ours")
    torch.save((ids, exact), folder / "inputs.pt")


def compare(label: str, folder: Path, turns: int) -> None:
    model, path = fb.load_model(folder / "ours"), folder / "Q4_0.gguf"
    ids, exact = torch.load(folder / "inputs.pt")
    sizes = sum(p.nbytes for p in model.parameters()), tensor_bytes(path)
    assert describe_path(model) == "fused blocks"
    assert abs(sizes[0] / sizes[1] - 1) < 0.03, sizes
    with ExitStack() as stack:
        peers = [stack.enter_context(Peer(path, 512, flash=flash)) for flash in (True, False)]
        losses = [
            divergence(exact, model(ids[:, :64]).logits[0]),
            divergence(exact, peers[0].forward(ids[:, :64].tolist(), all_logits=True)),
        ]
        if not losses[0] < 2 * losses[1] + 0.01:
            raise AssertionError(f"fewbits loses far more than llama.cpp: KL {losses}")
        rivals = {}
        for prompt in ids, ids[:, :8]:
            tokens = prompt.shape[1]
            rivals[tokens, "ours"] = partial(
                time_ours, partial(fb.generate, model, draft=None), prompt
            )
            rivals |= {(tokens, i): partial(time_peer, p, prompt) for i, p in enumerate(peers)}
        times = median_phase_times(rivals, turns)
    for case, tokens, phase, target in (
        (f"prefill of {PROMPT}", PROMPT, 0, 1.7),
        ("decode after 8", 8, 1, 1.3),
        (f"decode after {PROMPT}", PROMPT, 1, 1.3),
    ):
        rates = [(1 if phase else tokens) / times[tokens, side][phase] for side in ("ours", 0, 1)]
        ratio, megabytes = rates[0] / max(rates[1:]), " / ".join(f"{n / 1e6:.0f}" for n in sizes)
        cells = *(f"{rate:.1f}" for rate in rates), f"{ratio:.2f}x", against(ratio, target)
        print_row(label, megabytes, case, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*MODELS], choices=MODELS)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the files for later runs"
    )
    arguments = parser.parse_args()
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    rates = "fewbits, tokens/s", "llama.cpp, flash attention", "llama.cpp, without"
    print_header("Model", "MB, ours / theirs", "Case", *rates, "Speed", "Target")
    for label in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(arguments.keep or scratch, label)
            if not (folder / "inputs.pt").exists():
                folder.mkdir(parents=True, exist_ok=True)
                prepare(label, folder)
            if arguments.turns:
                compare(label, folder, arguments.turns)


if __name__ == "__main__":
    main()
