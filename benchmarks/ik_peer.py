"""Runs ik_llama.cpp, if FEWBITS_IK_LLAMA_CPP names a checkout with shared libraries in build/."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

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
    return library


class IkPeer:
    """Has the methods of `llama_peer.Peer`. Raises ValueError if it cannot load the file."""

    def __init__(self, path: Path, tokens: int, repack: bool) -> None:
        context = _library().open_peer(bytes(path), tokens, torch.get_num_threads(), repack)
        if not context:
            raise ValueError("it does not load")
        self._context, self._length = ctypes.c_void_p(context), 0

    def __enter__(self) -> "IkPeer":
        return self

    def __exit__(self, *_: object) -> None:
        _library().close_peer(self._context)

    def truncate_cache(self, tokens: int) -> None:
        assert tokens == 0
        _library().clear_peer(self._context)
        self._length = 0

    def forward(self, tokens: list[int], all_logits: bool = False) -> np.ndarray:
        ids = (ctypes.c_int * (count := len(tokens)))(*tokens)
        if not (logits := _library().run_peer(self._context, ids, count, self._length, all_logits)):
            raise RuntimeError("llama_decode failed")
        self._length += count
        shape = count if all_logits else 1, _library().vocabulary_of(self._context)
        return np.ctypeslib.as_array(logits, shape)
