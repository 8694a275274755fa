"""Times llama.cpp on each of GGUF's types, for the table in gguf/file/speeds.py."""

import copy
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from llama_peer import Peer, write_gguf
from speeds import SHORT, divergence, peer_rival, token_times
from tables import print_header, print_row

import fewbits as fb
from fewbits.gguf.export.formats import GgufFormats
from fewbits.gguf.file.layouts import TYPES

# Even in Q2_K, its weights are too many for a processor's cache.
CONFIG = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=2048, intermediate_size=8192, num_hidden_layers=1,
    num_attention_heads=16, tie_word_embeddings=True,
)  # fmt: skip


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    original, ids = transformers.LlamaForCausalLM(CONFIG), torch.randint(49152, (1, SHORT))
    rivals = {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for format in map(fb.Format, (*GgufFormats.candidates, "int4:g32")):
            name = TYPES[format].name if format in TYPES else str(format)
            model = fb.quantize_model(copy.deepcopy(original), fb.Recipe(format, format), "nearest")
            write_gguf(model, path := Path(scratch, f"{name}.gguf"))
            peer = stack.enter_context(Peer(path, 512, flash=False))
            logits = peer.forward(ids[0, :8].tolist(), all_logits=True)
            assert divergence(model(ids[:, :8]).logits[0], logits) < 0.01, name
            rivals[name] = peer_rival(peer, ids)
        times = token_times(rivals, turns=5)
    print_header("Type", "Prefill time / Q4_K's", "Decode time / Q4_K's")
    for name, phases in times.items():
        print_row(name, *(f"{a / b:.2f}" for a, b in zip(phases, times["Q4_K"], strict=True)))


if __name__ == "__main__":
    main()
