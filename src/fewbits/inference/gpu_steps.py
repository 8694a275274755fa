"""The steps that have Triton kernels. The others run as the interpreter runs them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fewbits.inference.interpreter import Pass, activated, rotary_table
from fewbits.kernels.ops.triton_attention import LONGEST_HEAD, PagedLayer, tokens_in_tile
from fewbits.kernels.ops.triton_linear import FEW_ROWS, Epilogue, on_tensor_cores
from fewbits.kernels.ops.triton_norms import normalize
from fewbits.kernels.ops.triton_weights import Weight
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.arithmetic import PLAIN
from fewbits.runtime.batch import Batch
from fewbits.runtime.steps import (
    Attend,
    Dense,
    Elementwise,
    Experts,
    Linear,
    Lookup,
    Norm,
    PlaceImages,
    Project,
    Step,
)
from fewbits.tensors.core.weights import arithmetic_of, storage_of
from fewbits.tensors.products.linear import by_experts, has_gpu_kernel

_FEWEST_PAGES = 256  # A pass's pages are padded to a power of two, so that a graph lasts long.
# A call costs Python as long as this many products cost the kernel that takes rows one by one.
_PRODUCTS_OF_A_CALL = 3e8


class DirectProject(Project):
    """A step whose weights all go straight to the tensor cores, with their epilogues."""

    __slots__ = ()


def _has_kernel(*linears: Linear) -> bool:
    return all(has_gpu_kernel(linear.weight.tensor) for linear in linears)


def is_recordable(step: Step) -> bool:
    """Tells whether a step of decode rows launches the same kernels in every pass."""
    match step:
        case Project():
            return _has_kernel(*(target.linear for target in step.targets))
        case Experts():
            return _has_kernel(step.gate_up, step.down)
        case Attend():
            return step.heads.dims <= LONGEST_HEAD
    return isinstance(step, Dense | Elementwise | Lookup | PlaceImages)


def is_invariant(step: Step, dtype: torch.dtype) -> bool:
    """Tells whether a step's results are the same wherever a prompt is cut."""
    if isinstance(step, Project):
        return dtype.itemsize == 2 and all(
            _has_kernel(x.linear)
            and x.linear.weight.tensor.dtype == dtype
            and arithmetic_of(x.linear.weight.tensor) is PLAIN
            for x in step.targets
        )
    return is_recordable(step) and not isinstance(step, Dense | Experts)


def padded_pages(batch: Batch) -> int:
    count = sum(len(pages) for _, pages in batch.tables)
    return max(_FEWEST_PAGES, 1 << (count - 1).bit_length())


def _pages(batch: Batch) -> Any:
    """Returns the addresses in all the page tables. kernels/triton/attention.py describes them."""
    found = [x.data_ptr() for _, pages in batch.tables for _, arrays in pages for x in arrays]
    return np.pad(np.array(found, np.int64), (0, 2 * padded_pages(batch) - len(found)))


def _tokens(index: int, context: object, batch: Batch) -> Any:
    """Returns what the attention kernels know of each token, for one kind of page."""
    starts = np.cumsum([0, *(len(pages) for _, pages in batch.tables)])
    tokens, row = np.empty((len(batch.tokens), 3), np.int64), 0
    for span, length in zip(batch.spans, batch.contexts[context].lengths, strict=True):
        own, table = tokens[row : (row := row + span.tokens)], span.first_table + index
        own[:, :2] = np.arange(length - span.tokens, length)[:, None]
        own[:, 2] = starts[table] - (batch.tables[table][0] or 0)
    if (later_keys := batch.contexts[context].later_keys) is not None:
        tokens[:, 1] += later_keys
    return tokens


def _tiles(size: int, batch: Batch) -> Any:
    """Cuts the prompts into runs of up to `size` tokens, and returns each one's row and length."""
    tiles, end = [], 0
    for span in batch.spans:
        rows = range(end, end := end + span.tokens, size)
        tiles += [] if span.is_decode else [(row, min(size, end - row)) for row in rows]
    return np.array(tiles[::-1], np.int64)  # The late tokens take longest, and so start first.


class GpuPass(Pass):
    def _normed(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if norm is None or (norm.weight is not None and norm.weight.shape != x.shape[-1:]):
            return super()._normed(x, norm)
        out = x.new_empty(x.shape)
        normalize(x if x.ndim == 3 else x[:, None], norm, out)
        return out

    def directproject(self, step: DirectProject) -> None:
        source = self._normed(self._rows(step.source), step.norm)
        for linear, column, kind, activation, scale in step.targets:
            encoded = storage_of(linear.weight.tensor)
            x = source if encoded.transform is None else encoded.transform.apply(source)
            out = self._rows(step.output)[:, column : column + linear.outputs]
            then = Epilogue(kind, activation, scale)
            self._multiply(x, encoded.without_residual, linear.bias, out, then)
            if encoded.residual:  # Such a weight has no epilogue.
                matrix, rows = encoded.residual
                self._multiply(x, matrix, None, added := x.new_empty(len(x), len(rows)), then)
                out.index_add_(1, rows, added)

    def _multiply(
        self, x: torch.Tensor, matrix: Encoded, bias: Any, out: torch.Tensor, then: Epilogue
    ) -> None:
        weight, count = Weight.of(matrix), self._decode_rows
        for rows, is_decode in (slice(count), True), (slice(count, None), False):
            if count > 0 if is_decode else count < x.shape[0]:
                on_tensor_cores(x[rows], weight, bias, out[rows], is_decode, then=then)

    def _decode_products(self, x: torch.Tensor, weight: Any, bias: Any) -> list[torch.Tensor]:
        if not has_gpu_kernel(weight):
            return super()._decode_products(x, weight, bias)
        return [F.linear(rows, weight, bias) for rows in x.split(FEW_ROWS)]

    def attend(self, step: Attend) -> None:
        if not is_recordable(step):
            return super().attend(step)
        batch, (heads, key_heads, dims) = self._batch, step.heads
        rows, (index, slot) = len(batch.tokens), batch.places[step.layer]
        codec, (codes, _) = batch.tables[index][1][0]
        tables = self._input(_tokens, index, step.context), self._input(_pages)
        layer = PagedLayer(codec, tuple(codes.shape[:4]), slot, *tables)
        if step.keys:
            shape = 1 + bool(step.values), rows, key_heads, dims
            new = codes.new_empty(shape, dtype=layer.input_dtype)
            for which, part in enumerate(new.unbind(), 1):
                self._write_heads(step, which, part)
            layer.append(new)
        if step.queries and step.output:
            self._write_heads(step, 0, queries := self._on.empty((rows, heads, dims)))
            size, count = tokens_in_tile(heads // key_heads, dims), self._decode_rows
            tiles = self._input(_tiles, size) if count < rows else None
            options = step.scale, step.window, step.first_key, step.soft_cap, step.sinks
            layer.attend(queries, self._rows(step.output), count, tiles, *options)
        return None

    def _write_heads(self, step: Attend, which: int, out: torch.Tensor) -> None:
        """Writes the queries (0), keys (1) or values (2), normed and rotated."""
        operand: Any = (step.queries, step.keys, step.values)[which]
        turns = which < 2 and step.is_rotary and self._batch.contexts[step.context].rotary
        rotary = self._input(rotary_table, step.context) if turns else None
        x = self._pieces(operand, *out.shape[1:])
        normalize(x, step.norms[which], out, rotary, step.pairing)

    def _expert_rows(self, step: Experts) -> list[slice]:
        decode = [slice(0, self._decode_rows)] * bool(self._decode_rows)
        return decode + self._prompts() if is_recordable(step) else super()._expert_rows(step)

    def _sum_experts(
        self, step: Experts, rows: slice, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        stack = step.gate_up.weight.tensor
        products_a_call = chosen.numel() * stack.numel() / len(stack) ** 2
        is_long = rows.stop > self._decode_rows and products_a_call > _PRODUCTS_OF_A_CALL
        if is_long or not is_recordable(step):
            return super()._sum_experts(step, rows, chosen, weights)
        x = self._rows(step.source)[rows, None].expand(*chosen.shape, -1).flatten(0, 1)
        both = by_experts(x, stack, step.gate_up.bias, chosen.flatten())
        inner = activated(step, both)
        results = by_experts(inner, step.down.weight.tensor, step.down.bias, chosen.flatten())
        return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1)
