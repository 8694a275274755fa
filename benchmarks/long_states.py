"""Checks the engine against transformers over 4,000 tokens of small trained hybrids."""

import copy
from pathlib import Path

import numpy as np
import texts
import torch
import transformers
from small_hybrids import CONFIGS, trained
from tables import print_header, print_row

import fewbits as fb
from fewbits.inference.runners import graph_runner
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.runner import Chunk
from fewbits.runtime.store import Store

_TOKENS, _PART = 4000, 500


def _decoded(model: object, tokens: list[int]) -> torch.Tensor:
    """Returns the engine's logits a token at a time, with a wrong guess taken back after each."""
    store, rows = Store(runner := graph_runner(model)), []
    store.open(sequence := CachedSequence(tokens, 0), 0)
    for token in tokens:
        store.reserve(sequence, 2)
        rows.append(runner.run([Chunk(sequence, [token, 7], 2, True, 1)], store.places)[0])
        store.commit(sequence, sequence.computed + 1)
    return torch.from_numpy(np.stack(rows))


def _with_decoded_weights(original: torch.nn.Module, model: torch.nn.Module) -> torch.nn.Module:
    plain, values = copy.deepcopy(original), dict(model.named_parameters())
    for name, weight in plain.named_parameters():
        weight.copy_(
            values[name].dequantize() if isinstance(values[name], fb.Tensor) else values[name]
        )
    return plain


def _cells(reference: torch.Tensor, logits: torch.Tensor) -> str:
    p, q = (each.double().log_softmax(-1) for each in (reference, logits))
    losses = (p.exp() * (p - q)).sum(-1)
    return f"{losses[:_PART].mean():.1e}, {losses[-_PART:].mean():.1e}"


def main(keep: Path) -> None:
    print_header("Model", "Perplexity", "Engine in float32", "Engine in int8", "Quantizing in all")
    for name in CONFIGS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder := trained(keep, name))
        ids, original = (
            texts.prose(tokenizer, windows=8).view(1, -1)[:, :_TOKENS],
            fb.load_model(folder),
        )
        before = original(ids, labels=ids, use_cache=False)
        calibration, cells = texts.prose(tokenizer, "valid", 8), []
        for compute in None, "auto":
            recipe = fb.Recipe("iq4:g32", compute=compute)
            model = fb.quantize_model(copy.deepcopy(original), recipe, "gptq", calibration)
            ours = _decoded(model, ids[0].tolist())
            same = _with_decoded_weights(original, model)(ids, use_cache=False).logits[0]
            cells.append(_cells(same, ours))
        print_row(name, f"{before.loss.exp():.1f}", *cells, _cells(before.logits[0], ours))
