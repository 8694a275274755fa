"""The packed layout: each row is a stream of codes, lowest bits first, padded to a whole byte."""

import torch
from torch.nn.functional import pad

_WORDS = {16: torch.int16, 32: torch.int32}


def row_bytes(cols: int, bits: int) -> int:
    return -(-cols * bits // 8)


def grouped(x: torch.Tensor, group: int) -> torch.Tensor:
    """Reshapes a matrix to [rows, groups, group], padding the last group with zeros."""
    rows, cols = x.shape
    return pad(x, (0, -cols % group)).reshape(rows, -(-cols // group), group)


def reinterpret(x: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Returns the bytes of `x` as a tensor of another dtype and shape."""
    if x.numel() == 0:
        return x.new_empty(shape, dtype=dtype)
    flat = x.contiguous().view(-1)
    if flat.stride(0) != 1:  # a single element is contiguous with any stride, which `view` refuses
        flat = flat.as_strided((1,), (1,))
    return flat.view(dtype).view(shape)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs a matrix of integers, keeping the low `bits` bits of each."""
    rows, cols = codes.shape
    if bits in _WORDS:
        words = codes.to(_WORDS[bits]).clone(memory_format=torch.contiguous_format)
        return words.view(-1).view(torch.uint8).view(rows, row_bytes(cols, bits))
    narrow = codes.to(torch.uint8) & (1 << bits) - 1
    # Eight codes fill exactly `bits` bytes.
    eights = pad(narrow, (0, -cols % 8)).view(rows, -(-cols // 8), 8)
    columns = [torch.zeros_like(eights[..., 0]) for _ in range(bits)]
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        columns[byte] = columns[byte] | eights[..., index] << shift
        if shift + bits > 8:
            columns[byte + 1] = columns[byte + 1] | eights[..., index] >> 8 - shift
    return torch.stack(columns, -1).flatten(1)[:, : row_bytes(cols, bits)].contiguous()


def unpack(packed: torch.Tensor, cols: int, bits: int) -> torch.Tensor:
    """Returns the unsigned codes of packed rows, as uint8 up to 8 bits and as int64 beyond."""
    rows, runs = packed.shape[0], -(-cols // 8)
    if bits in _WORDS:
        words = packed.reshape(-1).clone(memory_format=torch.contiguous_format).view(_WORDS[bits])
        return words.view(rows, cols).long() & (1 << bits) - 1
    columns = pad(packed, (0, runs * bits - packed.shape[1])).reshape(rows, runs, bits)
    codes = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = columns[..., byte] >> shift
        if shift + bits > 8:
            code = code | columns[..., byte + 1] << 8 - shift
        codes.append(code)
    return torch.stack(codes, -1).flatten(1)[:, :cols] & (1 << bits) - 1
