"""Does what llama-imatrix and llama-quantize do, with llama.cpp's own quantizer."""

import ctypes
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch

from fewbits.execution.capture import before_each_call, input_rows
from fewbits.gguf.model.architecture import placements
from fewbits.gguf.model.config import architecture_of_model
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, parameter_refs


def tensor_bytes(path: Path) -> int:
    """Returns the size of a GGUF file without its metadata, which is mostly the tokenizer."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def importance_matrix(model: Any, windows: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns each input column's mean square, for each expert apart, as llama-imatrix does."""
    sums: dict[ParameterRef, torch.Tensor] = {}

    def record(ref: ParameterRef, *call: Any) -> None:
        each = [
            torch.cat([x.square().sum(0), torch.tensor([len(x)])]) for x in input_rows(ref, *call)
        ]
        sums[ref] = sums.get(ref, 0) + torch.stack(each)

    with ExitStack() as hooks, one_expert_at_a_time(model), torch.no_grad():
        for ref in parameter_refs(model):
            if ref.role == "weights":
                hooks.enter_context(before_each_call(ref, ref.places[0], record))
        for window in windows:
            model.base_model(window[None], use_cache=False)
    means = {ref.name: (x[:, :-1] / x[:, -1:]).nan_to_num(1).flatten() for ref, x in sums.items()}
    placed, _ = placements(model, architecture_of_model(model))
    seen = (each for each in placed if each.ref.name in means)
    return {piece.name: means[each.ref.name] for each in seen for piece in each.pieces()}


def quantize_file(
    wide: Path, path: Path, kind: str, importance: dict[str, torch.Tensor] | None = None
) -> None:
    """Runs llama.cpp's own quantizer."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"], torch.get_num_threads()
    if importance:
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [
            (n.encode(), ctypes.cast(x.data_ptr(), floats), len(x)) for n, x in importance.items()
        ]
        options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(options)):
        raise RuntimeError("llama_model_quantize failed")
