"""Times torch's attention, recurrent and convolution layers, quantized and in floats."""

import copy
from functools import partial
from pathlib import Path

import torch
from tables import print_header, print_row, ratio
from timing import require_close, time_interleaved
from torch import nn

import fewbits as fb

# Each layer has the shape of a short input, and of a long one.
_LAYERS = {
    "MultiheadAttention, 512": (partial(nn.MultiheadAttention, 512, 8), (1, 1, 512), (128, 4, 512)),
    "The same, across sequences": (
        partial(nn.MultiheadAttention, 512, 8),
        (1, 1, 512),
        (128, 4, 512),
    ),
    "LSTM, 128": (partial(nn.LSTM, 128, 128), (1, 1, 128), (100, 8, 128)),
    "LSTM, 256": (partial(nn.LSTM, 256, 256), (1, 1, 256), (100, 8, 256)),
    "LSTM, 512": (partial(nn.LSTM, 512, 512), (1, 1, 512), (100, 8, 512)),
    "LSTM, 1024": (partial(nn.LSTM, 1024, 1024), (1, 1, 1024), (100, 8, 1024)),
    "GRU, 128": (partial(nn.GRU, 128, 128), (1, 1, 128), (100, 8, 128)),
    "GRU, 512": (partial(nn.GRU, 512, 512), (1, 1, 512), (100, 8, 512)),
    "LSTMCell, 128": (partial(nn.LSTMCell, 128, 128), (1, 128), (64, 128)),
    "LSTMCell, 512": (partial(nn.LSTMCell, 512, 512), (1, 512), (64, 512)),
    "Conv2d, 128": (partial(nn.Conv2d, 128, 128, 3), (1, 128, 8, 8), (4, 128, 32, 32)),
    "ConvTranspose2d, 128": (
        partial(nn.ConvTranspose2d, 128, 128, 4, 2),
        (1, 128, 8, 8),
        (4, 128, 32, 32),
    ),
}


def _speed(name: str, layer: nn.Module, packed: nn.Module, shape: tuple[int, ...]) -> str:
    x, other = torch.randn(2, *shape)
    inputs = (x, x, x) if isinstance(layer, nn.MultiheadAttention) else (x,)
    inputs = (x, other, other) if "across" in name else inputs
    require_close(packed(*inputs)[0], layer(*inputs)[0], 0.2, name)

    def repeated(module: nn.Module) -> None:  # A single short call would find the caches cold.
        for _ in range(20 if shape[0] == 1 else 1):
            module(*inputs)

    times = time_interleaved(
        {"float": partial(repeated, layer), "ours": partial(repeated, packed)}, 1
    )
    return ratio(times["float"], times["ours"])


def main(keep: Path) -> None:
    print_header("Layer and width", "Speed, one short input", "Speed, a long batch")
    for name, (make, *shapes) in _LAYERS.items():
        packed = fb.quantize_model(copy.deepcopy(layer := make().eval()))
        print_row(name, *(_speed(name, layer, packed, shape) for shape in shapes))
