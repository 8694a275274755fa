"""One of each of torch's layers that has a weight to quantize, with inputs for it."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils._pytree import tree_leaves


def _pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.5)
    return layer


def _packed_sequences():
    return rnn.pack_sequence([torch.randn(count, 32) for count in (2, 5, 3)], enforce_sorted=False)


def _random(*shapes):
    return lambda: tuple(map(torch.randn, shapes))


LAYERS = {
    "self-attention": (
        lambda: nn.MultiheadAttention(32, 2, batch_first=True),
        lambda: (torch.randn(2, 5, 32),) * 3,
    ),
    "cross-attention": (
        lambda: nn.MultiheadAttention(32, 2, add_bias_kv=True),
        _random((4, 2, 32), (5, 2, 32), (5, 2, 32)),
    ),
    "other widths": (
        lambda: nn.MultiheadAttention(32, 2, bias=False, kdim=64, vdim=40),
        _random((4, 32), (5, 64), (5, 40)),
    ),
    "lstm": (
        lambda: nn.LSTM(32, 48, 2, batch_first=True, bidirectional=True, proj_size=32),
        _random((2, 5, 32)),
    ),
    "packed lstm": (
        lambda: nn.LSTM(32, 32, bias=False, bidirectional=True),
        lambda: (_packed_sequences(),),
    ),
    "gru": (lambda: nn.GRU(32, 32, 2), _random((5, 2, 32), (2, 2, 32))),
    "packed gru": (lambda: nn.GRU(32, 32), lambda: (_packed_sequences(),)),
    "rnn": (lambda: nn.RNN(32, 32, nonlinearity="relu"), _random((5, 32))),
    "lstm cell": (
        lambda: nn.LSTMCell(32, 32),
        lambda: (torch.randn(3, 32), torch.randn(2, 3, 32).unbind()),
    ),
    "gru cell": (lambda: nn.GRUCell(32, 32, bias=False), _random((3, 32), (3, 32))),
    "rnn cell": (lambda: nn.RNNCell(32, 32), _random(32, 32)),
    "conv1d": (
        lambda: nn.Conv1d(8, 6, 3, padding="same", dilation=2, padding_mode="reflect"),
        _random((8, 9)),
    ),
    "conv2d": (lambda: nn.Conv2d(8, 6, (3, 2), 2, 1, groups=2), _random((2, 8, 7, 6))),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2, bias=False), _random((2, 4, 3, 4, 3))),
    "transposed 1d": (
        lambda: nn.ConvTranspose1d(8, 6, 4, 2, 1, groups=2, dilation=2),
        _random((2, 8, 9)),
    ),
    "transposed 2d": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1), _random((2, 8, 4, 5))),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(16, 6, 3)), _random((2, 16, 9))),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(32, 8)), _random((3, 32))),
    "older spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(32, 8)), _random((3, 32))),
    "pruned": (lambda: _pruned(nn.Linear(32, 8)), _random((3, 32))),
}


def layer_and_inputs(name):
    """Returns the same layer and inputs each time."""
    make_layer, make_inputs = LAYERS[name]
    torch.manual_seed(0)
    return make_layer().eval(), make_inputs()


def outputs(layer, inputs):
    leaves = tree_leaves(layer(*inputs))
    return torch.cat([x.flatten() for x in leaves if x is not None and x.is_floating_point()])
