"""The format that an error recommends works in the call that raised it."""

import re

import pytest
import torch
from torch import nn

import fewbits as fb

X = torch.linspace(-1, 1, 128).view(2, 64)
CALLS = {
    "quantize": lambda format: fb.quantize(X, format),
    "weights": lambda format: fb.quantize_model(nn.Linear(64, 2), format),
    "compute": lambda format: fb.matmul(X, X.T, compute=format),
    "kv_cache": lambda format: fb.Recipe(kv_cache=format),
}
REFUSED = [
    "codebook[0,1,2,3]:channel", "codebook[0,1]:none", "uint4", "uint8:channel", "uint4:none",
    "uint16:g32", "uint4:g32:scale=uint6", "e8m0:none", "bf16:g32", "int16:g32",
]  # fmt: skip


def advised(format, message):
    """The formats that a message recommends in place of `format`."""
    advice = message.rpartition("; ")[2]
    named = re.findall(r"\b(?:u?int\d+|bf16|fp32|b?float\w+)(?::\w+)*", advice)
    return named + [f"{format}:asym"] * ("add :asym" in advice)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("format", REFUSED)
def test_the_recommended_format_is_taken(call, format):
    try:
        call(format)
    except ValueError as error:
        message = str(error).partition(", not ")[0]
    else:
        assert format == "int16:g32"  # which only a cache refuses
        return
    assert advised(format, message), message
    for better in advised(format, message):
        call(better)


@pytest.mark.parametrize(
    ("format", "value"), [("fp16", 1e6), ("e5m2:none", 1e6), ("bf16", 3.4e38), ("fp16", 3.4e38)]
)
def test_the_advice_on_overflow(format, value):
    with pytest.raises(ValueError, match="would overflow") as caught:
        fb.quantize([value], format)
    assert advised(format, str(caught.value))
    for better in advised(format, str(caught.value)):
        assert fb.quantize([value], better).item() == pytest.approx(value, rel=0.01)
