"""Each test names a private part of torch that compat/torch_compile.py relies on."""

import pytest
import torch

from fewbits.compat.torch_compile import assert_async, in_fake_mode, is_fake, nonstrict_trace


def seen_while_tracing(probe):
    """Returns the results of `probe(x)` in a function that torch.compile runs to trace it."""
    seen = []

    def inner(x):
        seen.append(probe(x))
        return x + 1

    torch.compiler.reset()  # a cached graph would not be traced again
    compiled = torch.compile(lambda x: nonstrict_trace(inner)(x), backend="eager", fullgraph=True)
    compiled(torch.ones(2))
    return seen


def test_dynamo_nonstrict_trace_runs_a_function_instead_of_reading_it():
    assert set(seen_while_tracing(lambda _: torch.compiler.is_dynamo_compiling())) == {False}


def test_fake_tensor_is_fake():
    assert not is_fake(torch.ones(2))
    assert not is_fake(torch.ones(2, device="meta"))
    assert seen_while_tracing(is_fake)[0]


def test_get_dispatch_mode_finds_the_fake_mode():
    assert not in_fake_mode()
    assert seen_while_tracing(lambda _: in_fake_mode())[0]


def test_assert_async():
    assert_async(torch.tensor(True))
    with pytest.raises(RuntimeError, match="nonzero"):
        assert_async(torch.tensor(False))
