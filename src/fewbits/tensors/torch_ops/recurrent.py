"""Runs torch's recurrent layers through `linear`, since its own kernels need float weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.compat.torch_pytree import tree_map_only
from fewbits.numeric.arithmetic import PLAIN
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor

Linear = Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]
State = tuple[torch.Tensor, ...]  # the hidden state, and an LSTM's cell state
# Takes the products of the input and of the hidden state, and the state before.
Cell = Callable[[torch.Tensor, torch.Tensor, State], State]
_WEIGHTS_OF_A_STEP = 50_000  # Decoding so many takes as long as the Python of one step.


def _lstm(of_input: torch.Tensor, of_hidden: torch.Tensor, state: State) -> State:
    gates = of_input + of_hidden
    entering, forget, _, leaving = gates.sigmoid().chunk(4, -1)
    cell = torch.addcmul(forget * state[1], entering, gates.chunk(4, -1)[2].tanh())
    return leaving * cell.tanh(), cell


def _gru(of_input: torch.Tensor, of_hidden: torch.Tensor, state: State) -> State:
    reset, update, _ = (of_input + of_hidden).sigmoid().chunk(3, -1)
    new = torch.addcmul(of_input.chunk(3, -1)[2], reset, of_hidden.chunk(3, -1)[2]).tanh()
    return (new + update * (state[0] - new),)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, _: ((of_input + of_hidden).tanh(),),
    "rnn_relu": lambda of_input, of_hidden, _: ((of_input + of_hidden).relu(),),
}


def _one_step(
    cell: Cell, linear: Linear, x: torch.Tensor, state: Any, w_input: torch.Tensor,
    w_hidden: torch.Tensor, b_input: Any = None, b_hidden: Any = None,
) -> Any:  # fmt: skip
    before = (state,) if isinstance(state, torch.Tensor) else tuple(state)
    after = cell(linear(x, w_input, b_input), linear(before[0], w_hidden, b_hidden), before)
    return after if len(after) > 1 else after[0]


def _direction(
    cell: Cell, linear: Linear, rows: torch.Tensor, sizes: list[int], state: State,
    weights: Sequence[torch.Tensor], has_biases: bool, is_reversed: bool,
) -> tuple[torch.Tensor, State]:  # fmt: skip
    """Runs one layer over `rows`, which hold so many sequences at each step as `sizes` says."""
    w_input, w_hidden, *rest = weights
    b_input, b_hidden = rest[:2] if has_biases else (None, None)
    projection = rest[2 * has_biases :]
    steps, outputs = linear(rows, w_input, b_input).split(sizes), []
    for of_input in reversed(steps) if is_reversed else steps:
        count, is_whole = len(of_input), len(of_input) == len(state[0])
        before = state if is_whole else tuple(x[:count] for x in state)
        after = cell(of_input, linear(before[0], w_hidden, b_hidden), before)
        after = (linear(after[0], projection[0], None), after[1]) if projection else after
        outputs.append(after[0])
        pairs = zip(after, state, strict=True)
        state = after if is_whole else tuple(torch.cat([new, old[count:]]) for new, old in pairs)
    return torch.cat(outputs[::-1] if is_reversed else outputs), state


def _is_packed(arguments: Sequence[Any]) -> bool:
    """Tells a call on a PackedSequence, which has its batch sizes before the other arguments."""
    return not isinstance(arguments[3], bool)


def _all_steps(cell: Cell, linear: Linear, x: torch.Tensor, *arguments: Any) -> Any:
    """Takes the arguments of `torch.lstm` and the like, for a padded or a packed batch."""
    is_packed = _is_packed((x, *arguments))
    shared = arguments[is_packed : is_packed + 7]
    first, weights, has_biases, layers, dropout, is_training, is_both_ways = shared
    if is_packed:
        rows, sizes = x, arguments[0].tolist()
    else:
        x = x.transpose(0, 1) if arguments[7] else x
        rows, sizes = x.flatten(0, 1), [x.shape[1]] * len(x)
    first = (first,) if isinstance(first, torch.Tensor) else first
    ways, last = 1 + is_both_ways, []
    count = len(weights) // (layers * ways)
    for layer in range(layers):
        rows, outputs = F.dropout(rows, dropout, is_training) if layer else rows, []
        for index in range(layer * ways, (layer + 1) * ways):
            own, state = weights[index * count :][:count], tuple(each[index] for each in first)
            output, state = _direction(
                cell, linear, rows, sizes, state, own, has_biases, index % ways > 0
            )
            outputs.append(output)
            last.append(state)
        rows = torch.cat(outputs, -1)
    if not is_packed:
        rows = rows.unflatten(0, x.shape[:2])
        rows = rows.transpose(0, 1) if arguments[7] else rows
    return rows, *map(torch.stack, zip(*last, strict=True))


# For each of torch's recurrent functions, one that takes a `linear` and then the same arguments.
RECURRENT: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(torch, name + ending): partial(run, cell)
    for name, cell in _CELLS.items()
    for ending, run in (("", _all_steps), ("_cell", _one_step))
}


def _shortcut(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Decodes plain arithmetic's weights for torch's fused kernel, if there are steps enough."""
    given = (x for each in args for x in (each if isinstance(each, list) else [each]))
    packed = [x for x in given if isinstance(x, Tensor)]
    steps = 0 if "cell" in function.__name__ else len(args[1] if _is_packed(args) else args[0])
    if steps and not _is_packed(args) and args[-1]:  # The batch comes first.
        steps = args[0].shape[1]
    is_long = steps * _WEIGHTS_OF_A_STEP > sum(x.numel() for x in packed[:2])
    if kwargs or (is_long and all(x._arithmetic is PLAIN for x in packed)):
        return function(*tree_map_only(Tensor, Tensor.dequantize, args), **kwargs)

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        out = SHORTCUTS[F.linear](x, weight, bias)
        return F.linear(x, weight, bias) if out is NotImplemented else out

    return RECURRENT[function](linear, *args)


for _function in RECURRENT:
    SHORTCUTS[_function] = partial(_shortcut, _function)
