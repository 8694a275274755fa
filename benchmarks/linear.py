"""Times a 4096 x 4096 linear layer against onnxruntime, bitsandbytes and memory bandwidth."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import bitsandbytes as bnb
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from tables import print_header, print_row, ratio
from timing import Work, in_sequence, require_close, time_interleaved

import fewbits as fb

SIZE, SECONDS = 4096, 2
ROTATION_BYTES = 300e6  # Each turn reads this many bytes of weights, more than any cache holds.

Layer = Callable[[torch.Tensor], torch.Tensor]


def onnxruntime_layer(q: fb.Tensor, int8_compute: bool) -> Layer:
    """Returns an onnxruntime MatMulNBits layer with the codes and scales of `q`."""
    bits = q.storage_dtype.bits
    codes = (q.codes().short() + 2 ** (bits - 1)).to(torch.uint8).numpy()
    packed = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    node = helper.make_node(
        "MatMulNBits",
        ["x", "codes", "scales"],
        ["y"],
        domain="com.microsoft",
        K=SIZE,
        N=SIZE,
        bits=bits,
        block_size=32,
        accuracy_level=4 if int8_compute else 0,
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", SIZE]) for name in "xy")
    weights = [
        numpy_helper.from_array(packed.reshape(SIZE, SIZE // 32, -1), "codes"),
        numpy_helper.from_array(np.ravel(q.scale), "scales"),
    ]
    graph = helper.make_graph([node], "linear", [x], [y], weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False  # All layers share one warm pool, as in a model.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def bitsandbytes_layer(w: torch.Tensor) -> Layer:
    layer = bnb.nn.Linear4bit(SIZE, SIZE, bias=False, quant_type="nf4", compress_statistics=False)
    layer.weight = bnb.nn.Params4bit(w, False, quant_type="nf4", compress_statistics=False)
    return layer.to("cpu").eval()


def read_all(memory: torch.Tensor) -> Work:
    """Returns a function that reads every byte of `memory` once."""
    return memory.view(torch.float32).sum


class Case:
    """A quantized weight, in enough copies that each is read from memory and not from a cache."""

    def __init__(self, format: str) -> None:
        self.format = format
        self.weight = torch.randn(SIZE, SIZE) / 50
        self.q = fb.quantize(self.weight, format)
        self.copies = [self.q.clone() for _ in range(round(ROTATION_BYTES / self.q.nbytes))]

    def _ours(self, x: torch.Tensor, compute: str | None) -> Work:
        """Checks fewbits' result, and returns a function that multiplies `x` by every copy."""
        actual = fb.linear(x, self.copies[0], compute=compute)
        require_close(actual, x @ self.q.dequantize().T, 0.01 if compute else 1e-5, "fewbits")
        return in_sequence([partial(fb.linear, x, q, compute=compute) for q in self.copies])

    def compare(
        self, compute: str | None, peer: str, layers: list[Layer], counts: tuple[int, ...]
    ) -> None:
        """Times fewbits against a peer's layers, at each count of rows."""
        for rows in counts:
            x = torch.randn(rows, SIZE)
            require_close(layers[0](x), x @ self.q.dequantize().T, 0.02, peer)
            theirs = in_sequence([partial(layer, x) for layer in layers])
            times = time_interleaved({"ours": self._ours(x, compute), peer: theirs}, SECONDS)
            ours, rival = times["ours"] / len(self.copies), times[peer] / len(layers)
            figures = f"{ours * 1e3:.2f}", peer, f"{rival * 1e3:.2f}", ratio(rival, ours)
            print_row(f"`{self.format}`", compute or "float32", rows, *figures)

    def compare_onnxruntime(self, compute: str | None) -> None:
        layers = [onnxruntime_layer(self.q, bool(compute)) for _ in self.copies]
        self.compare(compute, "onnxruntime", layers, (1, 8, 256))

    def compare_memory(self) -> None:
        """Times a product with one row against merely reading as many bytes."""
        memory = [torch.ones(q.nbytes, dtype=torch.uint8) for q in self.copies]
        rivals = {
            "ours": self._ours(torch.randn(1, SIZE), None),
            "read": in_sequence([*map(read_all, memory)]),
        }
        ours, read = (t / len(memory) for t in time_interleaved(rivals, SECONDS).values())
        figures = f"{ours * 1e3:.2f}", f"{read * 1e3:.2f}", f"{self.q.nbytes / read / 1e9:.0f}"
        print_row(f"`{self.format}`", *figures, f"{ours / read:.2f}x")


def main(keep: Path) -> None:
    torch.manual_seed(0)
    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    print_header("Weights", "Compute", "Rows", "fewbits, ms", "Peer", "Peer, ms", "Speed")
    for format, compute in ("int4:g32", "int8:g32"), ("int8:g32", "int8:g32"), ("int4:g32", None):
        Case(format).compare_onnxruntime(compute)
    nf4 = Case("nf4:g64")
    nf4.compare(None, "bitsandbytes", [bitsandbytes_layer(nf4.weight) for _ in range(8)], (1,))

    print_header("Weights", "One row, ms", "Reading the bytes, ms", "GB/s", "Time")
    for format in "e4m3", "e5m2", "bf16", "fp16":
        Case(format).compare_memory()
