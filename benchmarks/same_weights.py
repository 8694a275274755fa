"""Times fewbits and llama.cpp on the very same codes and scales, and so at equal size and loss."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import texts
import torch
import transformers
from llama_peer import Peer, write_gguf
from model_files import ModelFiles
from models import GPT2, GRANITE, LARGE, PYTHIA, SMALL
from peer_files import tensor_bytes
from speeds import (
    FEW,
    SHORT,
    SHORT_SETTINGS,
    Speed,
    after_first,
    fastest,
    plain_decode,
    require_agreement,
    short_context,
)
from tables import print_header, print_row, rate, ratio

import fewbits as fb
from fewbits.inference.adapter import describe_path

_GGUF_TYPES = {"int4:g32": "Q4_0", "iq4:g32": "IQ4_NL", "int8:g32": "Q8_0"}
_GEMMA3_1B = {
    "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512,
    "query_pre_attn_scalar": 256, "max_position_embeddings": 32768,
}  # fmt: skip
_THEIRS = "llama.cpp"
_COLUMNS = f"Prefill of {SHORT}", f"Decode after {FEW}", f"Decode after {SHORT}"


def _require_same_model(model: Any, path: Path, ids: torch.Tensor) -> None:
    assert describe_path(model) == "fused blocks"
    assert abs(sum(p.nbytes for p in model.parameters()) / tensor_bytes(path) - 1) < 0.03
    with Peer(path, 2 * SHORT) as peer:
        theirs = peer.forward(ids[0, :64].tolist(), all_logits=True)
        require_agreement(after_first(model(ids[:, :64]).logits[0]), after_first(theirs))


def _prompt(files: ModelFiles, tokens: int) -> torch.Tensor:
    return texts.prose(files.tokenizer, windows=5).view(1, -1)[:, :tokens]


def _print_sweep(
    model: str, case: str, speeds: Mapping[Hashable, Speed], ours: str, phase: str
) -> None:
    theirs = (rate(getattr(speeds[_THEIRS, setting], phase)) for setting in SHORT_SETTINGS)
    speed = getattr(speeds[ours], phase)
    print_row(model, case, rate(speed), *theirs, ratio(speed, fastest(speeds, _THEIRS, phase)[0]))


def large_models(keep: Path) -> None:
    print_header("Model", "Case", "fewbits", *(f"llama.cpp, {s}" for s in SHORT_SETTINGS), "Ratio")
    for name in LARGE, GRANITE:
        folder, path = (files := ModelFiles(keep, name)).rounded("int4:g32")
        model, ids = fb.load_model(folder), _prompt(files, SHORT)
        _require_same_model(model, path, ids)
        ours, theirs = {"fb": plain_decode(model)}, {_THEIRS: path}
        few = short_context(ours, theirs, ids[:, :FEW], turns=3)
        short = short_context(ours | {"hf": model.generate}, theirs, ids, turns=3)
        for row in (
            (f"Decode after {FEW}", few, "fb", "decode"),
            (f"Decode after {SHORT}", short, "fb", "decode"),
            ("The same by `model.generate`", short, "hf", "decode"),
            (f"Prefill of {SHORT}", short, "fb", "prefill"),
        ):
            _print_sweep(name, *row)


def _cells(model: Any, path: Path, ids: torch.Tensor, turns: int) -> list[str]:
    """Returns a cell for each of _COLUMNS, with both speeds and llama.cpp's best setting."""
    _require_same_model(model, path, ids)
    few, short = (
        short_context({"fb": plain_decode(model)}, {_THEIRS: path}, prompt, turns)
        for prompt in (ids[:, :FEW], ids)
    )
    cells = []
    for speeds, phase in (short, "prefill"), (few, "decode"), (short, "decode"):
        ours, (theirs, setting) = getattr(speeds["fb"], phase), fastest(speeds, _THEIRS, phase)
        cells.append(f"{ratio(ours, theirs)}: {rate(ours)}, {rate(theirs)} ({setting})")
    return cells


def other_models(keep: Path) -> None:
    print_header("Model", "Weights", *_COLUMNS)
    cases = [*((SMALL, format) for format in _GGUF_TYPES), (GPT2, "int4:g32"), (PYTHIA, "int4:g32")]
    for name, format in cases:
        folder, path = (files := ModelFiles(keep, name)).rounded(format)
        cells = _cells(fb.load_model(folder), path, _prompt(files, SHORT), turns=5)
        print_row(name, f"`{format}`, {_GGUF_TYPES[format]}", *cells)
    torch.manual_seed(0)
    model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**_GEMMA3_1B)).eval()
    write_gguf(fb.quantize_model(model, "int4:g32", "nearest"), path := keep / "gemma3.gguf")
    cells = _cells(model, path, torch.randint(3, 262144, (1, SHORT)), turns=3)
    print_row("Gemma 3 1B, random weights", "`int4:g32`, Q4_0", *cells)


def their_files(keep: Path) -> None:
    print_header("Model", *_COLUMNS)
    for name in LARGE, GRANITE, PYTHIA:
        path = (files := ModelFiles(keep, name)).theirs("Q4_K_M")
        files.free_original()
        model = fb.load_model(path)
        print_row(name, *_cells(model, path, _prompt(files, SHORT), turns=3))
