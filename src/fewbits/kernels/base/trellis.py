"""The trellis code of the tcq formats: Ungerboeck's code of 32 states, along each row.

A code's top bit is its path bit, and the others pick a level within a subset. A row holds eight
trellises: column j follows column j - 8, and path bits before the row's start count as 0. The
subset is the parity of a code's own path bit and those of 2 and 5 steps before it. Subset 0 has the
levels at even positions, and subset 1 those at odd ones. The path bit of 3 steps before negates the
level.

Decoding needs only earlier codes of the same row, so rows can be looked up, sliced and sharded.
"""

import torch
from torch.nn.functional import pad

from fewbits.numeric.arithmetic import level_table
from fewbits.numeric.dtypes import TrellisDType

STRIDE = 8
SUBSET_DELAYS, SIGN_DELAY = (2, 5), 3


def levels_of(codes: torch.Tensor, dtype: TrellisDType) -> torch.Tensor:
    """Decodes a uint8 matrix of codes to float32."""
    top, cols = 1 << dtype.bits - 1, codes.shape[1]

    def path(delay: int) -> torch.Tensor:
        return pad(codes & top, (STRIDE * delay, 0))[:, :cols]

    table = torch.tensor(level_table(dtype), dtype=torch.float32, device=codes.device)
    levels = table[(codes ^ path(SUBSET_DELAYS[0]) ^ path(SUBSET_DELAYS[1])).int()]
    return levels.where(path(SIGN_DELAY) == 0, 0 - levels)


def column_sequence(cols: int, device: torch.device) -> torch.Tensor:
    """Returns the columns of the first trellis in order, then those of the second, and so on."""
    return torch.arange(cols, device=device).view(-1, STRIDE).T.flatten()
