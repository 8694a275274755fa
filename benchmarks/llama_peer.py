"""Runs llama.cpp for comparison, on the exact codes and scales of our models or on its own."""

import ctypes
import weakref
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from models import HUB_IDS, SMALL

from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.models.export.target import Output
from fewbits.workflows.targets import TARGETS

_FLOAT_POINTER = ctypes.POINTER(ctypes.c_float)
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def _start() -> None:
    """Starts llama.cpp, and raises unless it was built with this processor's fast kernels."""
    llama_cpp.llama_log_set(_SILENCE, None)
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode()
    if "REPACK = 1" not in features or not ("AVX2 = 1" in features or "NEON = 1" in features):
        raise RuntimeError(f"this llama.cpp was not compiled for the processor: {features}")


_start()


def write_gguf(model: torch.nn.Module, path: Path, tokenizer: object = None) -> None:
    """Writes a float or quantized model. One with random weights borrows a tokenizer."""
    tokenizer = tokenizer or load_tokenizer(model.name_or_path or HUB_IDS[SMALL])
    TARGETS["gguf"].write(model, Output(path, True, tokenizer))


class _Weights:
    """A loaded file. It is not mapped, since the system could then evict it between two turns."""

    def __init__(self, path: Path, repack: bool) -> None:
        options = llama_cpp.llama_model_default_params()
        options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        options.use_extra_bufts = repack
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        weakref.finalize(self, llama_cpp.llama_model_free, self.model)


_LOADED: weakref.WeakValueDictionary[tuple[Path, bool], _Weights] = weakref.WeakValueDictionary()


class Peer:
    """A llama.cpp context that is run as `Llama.eval` runs it. Those of one file share weights."""

    STATE_WORDS = 3, 3, 4

    def __init__(
        self, path: Path, tokens: int, cache: str = "F16", flash: bool = True, repack: bool = True
    ) -> None:
        self._weights = _LOADED[path, repack] = _LOADED.get((path, repack)) or _Weights(
            path, repack
        )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = tokens
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        options.type_k = options.type_v = gguf.GGMLQuantizationType[cache]
        options.n_batch = options.n_ctx
        self._context = llama_cpp.llama_init_from_model(self._weights.model, options)
        self._batch = llama_cpp.llama_batch_init(options.n_batch, 0, 1)
        vocabulary = llama_cpp.llama_model_get_vocab(self._weights.model)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self._length = 0

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        del self._weights

    def truncate_cache(self, tokens: int) -> None:
        """Drops everything after the first `tokens` tokens from the KV cache."""
        memory = llama_cpp.llama_get_memory(self._context)
        if not llama_cpp.llama_memory_seq_rm(memory, 0, tokens, -1):
            raise RuntimeError("llama.cpp cannot take these tokens back")
        self._length = tokens

    def state(self) -> bytes:
        buffer = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, 0))()
        llama_cpp.llama_state_seq_get_data(self._context, buffer, len(buffer), 0)
        return bytes(buffer)

    def restore(self, state: bytes, tokens: int) -> None:
        start = ctypes.cast(state, ctypes.POINTER(ctypes.c_uint8))
        if llama_cpp.llama_state_seq_set_data(self._context, start, len(state), 0) != len(state):
            raise RuntimeError("llama.cpp does not take this state")
        self._length = tokens

    def forward(self, tokens: list[int], all_logits: bool = False) -> np.ndarray:
        """Appends tokens to the sequence, and returns the logits of the last or of all of them."""
        batch, count = self._batch, len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, self._length + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = all_logits or index == count - 1
        batch.n_tokens = count
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        self._length += count
        logits = ctypes.cast(llama_cpp.llama_get_logits(self._context), _FLOAT_POINTER)
        return np.ctypeslib.as_array(logits, (count if all_logits else 1, self._vocab_size))
