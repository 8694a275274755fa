"""llama.cpp runs our GGUF files. `make llama-cpp` runs this, since llama.cpp is slow to build."""

import numpy as np
import pytest
import torch
import transformers
from llama_cpp import Llama
from support import relative_error
from tiny import TEXTS, logits, tiny_model, trained_tokenizer

import fewbits as fb

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32, "rope_theta": 1e4}


@pytest.fixture
def exported(run):
    def exported(model, tokenizer):
        fb.save_model(model, "ours", tokenizer=tokenizer)
        assert run("convert", "ours", "--to", "gguf", "-o", "m.gguf")[0] == 0
        return Llama("m.gguf", n_ctx=512, logits_all=True, verbose=False)

    return exported


def their_logits(peer, ids):
    peer.eval(ids)
    return torch.tensor(np.array(peer.scores[: len(ids)]))


@pytest.mark.parametrize(
    ("kind", "format", "changes"),
    [
        *(
            ("llama", format, {})
            for format in ("int4", "int5", "int8", "iq4", "mxfp4", "int4:asym", "bf16")
        ),
        *((kind, "int8", {}) for kind in ("mistral", "qwen2")),
        ("qwen3", "int8", {"head_dim": 32}),
        ("smollm3", "int8", {"num_hidden_layers": 4}),
        ("llama", "int8", {"attention_bias": True, "mlp_bias": True}),
        ("llama", "int8", {"rope_parameters": LLAMA3 | SHORT}),
        ("llama", "int8", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
        (
            "llama",
            "int8",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
        ),
    ],
)
def test_logits(exported, kind, format, changes):
    model = tiny_model(kind, vocab_size=600, **changes)
    for vector in (p for p in model.parameters() if p.ndim == 1):
        vector.data += torch.randn_like(vector) / 5
    peer, ids = (
        exported(fb.quantize_model(model, format), trained_tokenizer("gpt-2")),
        torch.randint(500, (1, 60)),
    )
    assert relative_error(their_logits(peer, ids[0].tolist()), logits(model, ids)[0]) < 0.05


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "qwen2", "sentencepiece"])
def test_tokens(exported, name):
    tokenizer = trained_tokenizer(name)
    peer = exported(fb.quantize_model(tiny_model(vocab_size=600)), tokenizer)
    # After a special token, llama.cpp's SentencePiece adds a space that transformers' does not.
    for text in TEXTS[: 3 if name == "sentencepiece" else None]:
        assert peer.tokenize(text.encode(), special=True) == tokenizer(text).input_ids


def test_a_real_model(exported, test_data):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL)
    model = fb.quantize_model(fb.load_model(REAL), "iq4", "search")
    peer, prose = exported(model, tokenizer), (test_data / "wikitext-2/test.txt").read_text("utf-8")
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    for text in *TEXTS, chat, prose:
        assert peer.tokenize(text.encode(), special=True) == tokenizer(text).input_ids
    ids = torch.tensor([tokenizer(prose).input_ids[:256]])
    exact = logits(fb.load_model("ours", compute="none"), ids)[0]
    theirs = relative_error(their_logits(peer, ids[0].tolist()), exact)
    assert theirs < 2 * relative_error(logits(model, ids)[0], exact)
    reply = peer.create_chat_completion(turn, temperature=0, max_tokens=100)["choices"][0]
    assert "Paris" in reply["message"]["content"]
    assert reply["finish_reason"] == "stop"
