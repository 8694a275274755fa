import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fewbits.modules.experts import with_one_gradient


class LargeResults(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += not func.is_view and getattr(result, "ndim", 0) == 3
        return result


def test_a_stacks_gradient_is_assembled_once():
    stack, x = torch.randn(16, 4, 8, requires_grad=True), torch.randn(8)

    def gradient(experts):
        loss = sum((experts[index] @ x).square().sum() for index in torch.arange(1, 16))
        with LargeResults() as large:
            return torch.autograd.grad(loss + experts[0, 0, 0], stack)[0], large.count

    (expected, usual), (actual, ours) = gradient(stack), gradient(with_one_gradient(stack))
    assert torch.equal(actual, expected)
    assert ours < 6 < 16 < usual
    assert type(with_one_gradient(stack) * 2) is torch.Tensor
