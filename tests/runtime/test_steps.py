"""Single steps, in the core and in the interpreter, against torch."""

import pytest
import torch
import torch.nn.functional as F

from fewbits.inference.interpreter import Interpreter
from fewbits.inference.packed_attention import core_of
from fewbits.kernels.backends import cpu_backend
from fewbits.runtime.batch import Batch, Span
from fewbits.runtime.steps import Buffer, Dense, Elementwise, Norm, Operand

X, OUT = Buffer("x", 70), Buffer("out", 70)
WEIGHT = torch.randn(70, 70, generator=torch.Generator().manual_seed(0))
STEPS = {
    "dense": (
        Dense(X, Operand(OUT), WEIGHT, WEIGHT[0], 0.5),
        lambda x: (x @ WEIGHT.T + WEIGHT[0]) / 2,
    ),
    "elementwise": (
        Elementwise(Operand(X), Operand(OUT), 70, 1, Norm(True, WEIGHT[1], None, 1e-5), "tanh"),
        lambda x: F.layer_norm(x, [70], WEIGHT[1]).tanh(),
    ),
}


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_computes_its_definition(name, rows, native_isa):
    (step, definition), x = STEPS[name], WEIGHT[:rows]
    batch, (native, interpreted) = (
        Batch([Span(rows, rows == 1)], [], {}, {}),
        torch.zeros(2, rows, 70),
    )
    core_of(cpu_backend()).compile([step], [X, OUT]).run([x.numpy(), native.numpy()], batch)
    Interpreter(x.device, x.dtype).compile([step], [X, OUT]).run([x, interpreted], batch)
    torch.testing.assert_close([native, interpreted], [definition(x)] * 2, rtol=1e-4, atol=1e-4)


def test_gelu_is_within_a_millionth(native_isa):
    x = torch.cat([torch.linspace(-20, 20, 6997), torch.tensor([-1e30, 1e30, torch.nan])])
    step, out = Elementwise(Operand(X), Operand(OUT), 70, activation="gelu"), torch.empty(100, 70)
    program = core_of(cpu_backend()).compile([step], [X, OUT])
    program.run([x.view(100, 70).numpy(), out.numpy()], Batch([Span(100, False)], [], {}, {}))
    expected = F.gelu(x.double()).float()
    torch.testing.assert_close(out.flatten(), expected, rtol=2e-7, atol=1e-6, equal_nan=True)
