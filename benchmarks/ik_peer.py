"""Runs ik_llama.cpp, if FEWBITS_IK_LLAMA_CPP names a checkout with shared libraries in build/."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch

CHECKOUT = os.environ.get("FEWBITS_IK_LLAMA_CPP")


@cache
def _library() -> ctypes.CDLL:
    root = Path(CHECKOUT).absolute()
    includes = (f"-I{root / folder}" for folder in ("include", "ggml/include"))
    with tempfile.TemporaryDirectory() as folder:
        files = Path(__file__).with_suffix(".cpp"), root / "build/src/libllama.so"
        output = "-shared", "-fPIC", f"-Wl,-rpath,{files[1].parent}", "-o", f"{folder}/peer.so"
        subprocess.run([os.environ.get("CXX", "c++"), *includes, *files, *output], check=True)
        # Its symbols have the names of llama.cpp's, which is loaded too.
        library = ctypes.CDLL(output[-1], os.RTLD_LOCAL | os.RTLD_DEEPBIND)
    library.open_peer.restype = ctypes.c_void_p
    library.run_peer.restype = ctypes.POINTER(ctypes.c_float)
    library.llama_state_seq_get_size.restype = ctypes.c_size_t
    library.llama_state_seq_set_data.restype = ctypes.c_size_t
    return library


class IkPeer:
    """Has the methods of `llama_peer.Peer`. Raises ValueError if it cannot load the file."""

    STATE_WORDS = 0, 2, 2

    def __init__(self, path: Path, tokens: int, repack: bool, cache: str = "F16") -> None:
        options = tokens, torch.get_num_threads(), repack, int(gguf.GGMLQuantizationType[cache])
        context = _library().open_peer(bytes(path), *options)
        if not context:
            raise ValueError("it does not load")
        self._context, self._length = ctypes.c_void_p(context), 0

    def __enter__(self) -> "IkPeer":
        return self

    def __exit__(self, *_: object) -> None:
        _library().close_peer(self._context)

    def truncate_cache(self, tokens: int) -> None:
        _library().truncate_peer(self._context, tokens)
        self._length = tokens

    def state(self) -> bytes:
        buffer = ctypes.create_string_buffer(
            _library().llama_state_seq_get_size(self._context, 0, 0)
        )
        _library().llama_state_seq_get_data(
            self._context, buffer, ctypes.c_size_t(len(buffer)), 0, 0
        )
        return buffer.raw

    def restore(self, state: bytes, tokens: int) -> None:
        size = ctypes.c_size_t(len(state))
        if _library().llama_state_seq_set_data(self._context, state, size, 0, 0) != len(state):
            raise RuntimeError("ik_llama.cpp does not take this state")
        self._length = tokens

    def forward(self, tokens: list[int], all_logits: bool = False) -> np.ndarray:
        ids = (ctypes.c_int * (count := len(tokens)))(*tokens)
        if not (logits := _library().run_peer(self._context, ids, count, self._length, all_logits)):
            raise RuntimeError("llama_decode failed")
        self._length += count
        shape = count if all_logits else 1, _library().vocabulary_of(self._context)
        return np.ctypeslib.as_array(logits, shape)
