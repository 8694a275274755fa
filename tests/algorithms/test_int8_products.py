import pytest
import torch
from support import relative_error

from fewbits.algorithms import int8_products
from fewbits.algorithms.int8_products import Int8Linears, int8_matmul
from fewbits.execution.distributed import Ranks
from fewbits.quantization.statistics import accumulate_hessian
from fewbits.tensors import contiguous, matmul


@pytest.fixture(autouse=True)
def on_every_processor(monkeypatch):
    monkeypatch.setattr(int8_products, "_WITHOUT_DOT_PRODUCTS", ())


def test_a_processor_without_dot_products_multiplies_in_float32(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("FEWBITS_ISA", "portable")
    a, b = torch.randn(2, 200, 200)
    assert torch.equal(int8_matmul(a, b), matmul(a, b))
    assert relative_error(int8_matmul(a, b), a.double() @ b.double()) < 1e-6


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("slice_elements", [1 << 23, 1])
def test_a_product_is_within_a_percent_at_any_magnitude(size, slice_elements, monkeypatch):
    monkeypatch.setattr(int8_products, "SLICE_ELEMENTS", slice_elements)
    a, b = torch.randn(250, 400) * size, torch.randn(250, 201)
    assert 1e-3 < relative_error(int8_matmul(a.T, b) / size, a.T / size @ b) < 0.01


def test_small_or_damaged_operands_keep_torchs_product():
    a, b = torch.randn(2, 200, 200)
    assert torch.equal(int8_matmul(a[:50], b), a[:50] @ b)
    b[3, 3] = torch.nan
    assert int8_matmul(a, b)[:, 3].isnan().all()


def test_any_layout_is_made_contiguous():
    x = torch.randn(70, 45)
    for view in x, x.T, x[:, 3:20].T, x[::2, ::3], x[:1].T:
        assert contiguous(view).is_contiguous()
        assert torch.equal(contiguous(view), view)


def test_a_linear_layer_and_its_gradients_are_near_torchs():
    layer, x = torch.nn.Linear(200, 210), torch.randn(2, 110, 200, requires_grad=True)
    slope, inputs = torch.randn(2, 110, 210), [x, *layer.parameters()]
    with Int8Linears():
        out = layer(x)
    ours, exact = ([y, *torch.autograd.grad(y, inputs, slope)] for y in (out, layer(x)))
    errors = [relative_error(a.detach(), b.detach()) for a, b in zip(ours, exact, strict=True)]
    assert 1e-3 < min(errors[:3]) < max(errors) < 0.01


def test_a_hessians_error_is_far_below_its_damping_even_with_huge_inputs():
    x = torch.randn(2500, 800) * torch.logspace(-2, 2, 800)
    x[::256, ::100] *= 1000
    exact, hessian = x.double().T @ x.double(), accumulate_hessian(x.split(500), x, Ranks())[0]
    sizes = exact.diagonal().sqrt()
    error = torch.linalg.matrix_norm((hessian - exact) / sizes / sizes[:, None], 2)
    assert 1e-4 < error < 0.1 * 4 * 800 / 2500
