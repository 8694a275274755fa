import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from support import on_backend, relative_error
from torch import nn

import fewbits as fb
from fewbits.training import AdamW

STATES = ["float32", "bf16", "fp8", "int8"]
SHAPES = [(), (0, 5), (7,), (300,), (5, 3), (4, 200), (2, 3, 5, 5), (130, 257)]


def parameters(dtype=torch.float32):
    draw = torch.Generator().manual_seed(1)
    return [nn.Parameter(torch.randn(shape, generator=draw).to(dtype)) for shape in SHAPES]


def take_steps(optimizer, steps):
    for step in steps:
        draw = torch.Generator().manual_seed(step)
        for p in (p for group in optimizer.param_groups for p in group["params"]):
            sizes = torch.logspace(-4, -1, p.numel()).view(p.shape)
            p.grad = ((torch.randn(p.shape, generator=draw) + 0.3) * sizes).to(p.dtype)
        optimizer.step()
    return torch.cat([p.detach().flatten() for g in optimizer.param_groups for p in g["params"]])


def state_bytes(optimizer):
    return sum(part.nbytes for held in optimizer.state.values() for part in held.values())


@pytest.mark.parametrize(
    ("state", "limit"), [("float32", 1e-5), ("bf16", 0.01), ("int8", 0.03), ("fp8", 0.1)]
)
def test_it_follows_torch(isa, state, limit):
    start, settings = take_steps(AdamW(parameters()), []), {"lr": 0.01, "weight_decay": 0.1}
    ours = take_steps(AdamW(parameters(), state=state, **settings), range(25))
    theirs = take_steps(torch.optim.AdamW(parameters(), **settings), range(25))
    assert relative_error(ours - start, theirs - start) < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state", STATES)
def test_every_back_end_gives_the_same_bits(native_isa, state, dtype):
    ours, expected = (AdamW(parameters(dtype), state=state) for _ in range(2))
    values = take_steps(ours, range(5))
    with on_backend("reference"):
        assert torch.equal(values, take_steps(expected, range(5)))
    torch.testing.assert_close(
        ours.state_dict()["state"], expected.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("state", ["bf16", "fp8", "int8"])
def test_the_second_moment_decays_though_each_change_is_under_a_code(state):
    p = nn.Parameter(torch.zeros(64, 128))
    optimizer, p.grad = AdamW([p], state=state), torch.ones(64, 128)
    optimizer.step()
    p.grad[:, 1:], p.grad[:, 0] = 0, 0.03  # the first column holds each block's scale still
    for _ in range(1000):
        optimizer.step()
    # A gradient that is too small to change the second moment then reveals it, through the step.
    p.data.zero_()
    p.grad[:, 1:] = 1e-3
    optimizer.step()
    square = (1e-3 * 1e-4 / p.detach()[:, 1:]) ** 2 * (1 - 0.999**1002)
    assert float(square.mean()) == pytest.approx(1e-3 * 0.999**1001, rel=0.06)


@pytest.mark.parametrize("state", ["fp8", "int8"])
def test_a_tiny_gradient_beside_a_huge_one_takes_no_huge_step(state):
    p = nn.Parameter(torch.zeros(50, 128))
    optimizer = AdamW([p], lr=1, weight_decay=0, state=state)
    for step in range(30):
        p.grad = torch.logspace(-9, 3, 128).repeat(50, 1) * (step < 10)
        before = p.detach().clone()
        optimizer.step()
        assert (p - before).abs().max() < 1.5


def beside_one(size):
    return lambda step, draw: torch.full((8, 256), size).index_fill(1, torch.tensor(0), 1)


SIZES = torch.logspace(-7, 0, 256).expand(8, -1)
GRADIENTS = {
    "constant, 1e-4": beside_one(1e-4),
    "constant, 1e-6": beside_one(1e-6),
    "under epsilon": beside_one(1e-11),
    "noisy": lambda step, draw: (torch.randn(8, 256, generator=draw) + 0.5) * SIZES,
    "heavy-tailed": lambda step, draw: torch.empty(8, 256).log_normal_(-9, 3, generator=draw),
    "sparse": lambda step, draw: SIZES * (torch.rand(8, 256, generator=draw) < 0.02),
    "periodic": lambda step, draw: SIZES * (step % 34 == 0),
    "jumping": lambda step, draw: SIZES * 1000.0 ** (step // 100),
}


@pytest.mark.parametrize("state", ["bf16", "fp8", "int8"])
@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
def test_each_weight_moves_as_in_torch_whatever_its_neighbours_do(gradient, state):
    moves = []
    for make in torch.optim.AdamW, lambda *args, **kwargs: AdamW(*args, **kwargs, state=state):
        p, draw = nn.Parameter(torch.zeros(8, 256)), torch.Generator().manual_seed(0)
        optimizer, places = make([p], weight_decay=0), [p.detach().clone()]
        for step in range(300):
            p.grad = gradient(step, draw)
            optimizer.step()
            places.append(p.detach().clone())
        moves.append((torch.stack(places).diff(dim=0).abs().max(), places[-1]))
    (their_step, theirs), (our_step, ours) = moves
    assert our_step < 1.5 * their_step
    for columns in torch.arange(1, 256).chunk(8):
        assert ours[:, columns].sum() / theirs[:, columns].sum() == pytest.approx(1, abs=0.05)
        assert relative_error(ours[:, columns], theirs[:, columns]) < 0.15


@pytest.mark.parametrize("settings", [{}, {"betas": (0.9, 0), "eps": 1e-30}], ids=str)
@pytest.mark.parametrize("state", ["fp8", "int8"])
def test_back_ends_agree_at_the_ends_of_the_range(native_isa, state, settings):
    def trained():
        p, draw = nn.Parameter(torch.zeros(6, 300)), torch.Generator().manual_seed(0)
        optimizer = AdamW([p], state=state, **settings)
        for step in range(4):
            p.grad = torch.randn(6, 300, generator=draw) * extreme_sizes(step)
            optimizer.step()
        return [p.detach(), *optimizer.state[p].values()]

    actual = trained()
    with on_backend("reference"):
        torch.testing.assert_close(actual, trained(), rtol=0, atol=0)


def extreme_sizes(step):
    ones = torch.ones(300)
    rows = ones * 0, ones * 1e-25, ones * (step == 0), torch.arange(300) % 3 == step
    return torch.stack([torch.logspace(-30, 17, 300), torch.logspace(-6, 0, 300), *rows])


@pytest.mark.parametrize("duplicate", [lambda o: o, lambda o: pickle.loads(pickle.dumps(o))])
def test_released_moments_go_on_in_todays_codes(duplicate):
    """Without gradients, each step is the one before it times a factor that the betas fix."""
    file = Path(__file__).parents[1] / "fixtures/version-1/optimizer.pt"
    saved = torch.load(file, weights_only=True)
    params = [nn.Parameter(torch.zeros_like(each)) for each in saved["after"]]
    optimizer = AdamW([{"params": params[i : i + 2]} for i in range(0, 8, 2)])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer, steps = duplicate(optimizer), []
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(2):
        for p in params:
            p.data, p.grad = torch.zeros_like(p), torch.zeros_like(p)
        optimizer.step()
        steps.append([p.detach().clone() for p in params])
        optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(steps[0], saved["after"], rtol=1e-5, atol=0)
    count = int(optimizer.state[params[0]]["step"])
    factor = 0.9 * (1 - 0.9 ** (count - 1)) / (1 - 0.9**count)
    factor *= math.sqrt((1 - 0.999**count) / (1 - 0.999 ** (count - 1)) / 0.999)
    assert all(relative_error(b, a * factor) < 0.1 for a, b in zip(*steps, strict=True))


def test_bfloat16_parameters_take_steps_that_are_under_their_spacing():
    results = []
    for kind in AdamW, torch.optim.AdamW:
        p = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
        optimizer, p.grad = kind([p], lr=1e-4, weight_decay=0), torch.ones_like(p)
        for _ in range(500):
            optimizer.step()
        results.append(float(p.detach().float().mean()))
    assert results == [pytest.approx(0.95, abs=0.002), 1]


@pytest.mark.parametrize("shape", [(100_000,), (576, 576), (4096, 16), (512, 33), (64, 64, 3, 3)])
def test_int8_state_takes_two_bytes_a_parameter(shape):
    optimizer = AdamW([nn.Parameter(torch.zeros(shape))], state="int8")
    take_steps(optimizer, [0])
    assert 2 <= state_bytes(optimizer) / math.prod(shape) <= 2.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state", STATES)
def test_resuming_is_exact(state, dtype):
    whole, first = (AdamW(parameters(dtype), state=state) for _ in range(2))
    take_steps(first, range(3))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    resumed = AdamW(copy.deepcopy(first.param_groups[0]["params"]), lr=9)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert state_bytes(resumed) == state_bytes(first)
    expected = take_steps(whole, range(6))
    assert torch.equal(take_steps(resumed, range(3, 6)), expected)
    assert torch.equal(take_steps(copy.deepcopy(first), range(3, 6)), expected)


def test_the_state_of_torchs_own_loads():
    theirs = torch.optim.AdamW(parameters())
    take_steps(theirs, range(3))
    ours = AdamW(copy.deepcopy(theirs.param_groups[0]["params"]))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(take_steps(ours, range(3, 6)), take_steps(theirs, range(3, 6)))


def test_another_models_state_is_refused_and_changes_nothing():
    saved, other = AdamW(parameters()), AdamW(parameters()[::-1], lr=0.5)
    take_steps(saved, [0])
    with pytest.raises(ValueError, match="another model"):
        other.load_state_dict(saved.state_dict())
    assert (other.param_groups[0]["lr"], len(other.state)) == (0.5, 0)


def test_groups_schedulers_and_closures():
    results = []
    for make in (lambda groups: AdamW(groups, state="fp32")), torch.optim.AdamW:
        all_ = parameters()
        optimizer = make([{"params": all_[:4], "weight_decay": 0.5}, {"params": all_[4:]}])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=9)
        for step in range(8):
            values = take_steps(optimizer, [step])
            schedule.step()
        results.append(values)
        assert optimizer.step(lambda: torch.is_grad_enabled()) is True
    torch.testing.assert_close(*results)


def test_each_group_has_its_own_state():
    a, b = (nn.Parameter(torch.zeros(4, 64)) for _ in range(2))
    optimizer = AdamW([{"params": [a]}, {"params": [b], "state": torch.float32}])
    take_steps(optimizer, [0])
    assert [optimizer.state[p]["exp_avg"].dtype for p in (a, b)] == [torch.int8, torch.float32]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e30])
def test_a_gradient_that_is_not_finite_skips_the_whole_step(bad, dtype):
    optimizer = AdamW(parameters(dtype))
    values, before = take_steps(optimizer, [0]), copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.param_groups[0]["params"][-1].grad[-1, -1] = bad
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert torch.equal(take_steps(optimizer, []), values)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


def test_parameters_that_are_not_contiguous():
    values = torch.randn(8, 4, 3, 3)
    plain = nn.Parameter(values.clone())
    last = nn.Parameter(values.to(memory_format=torch.channels_last))
    assert torch.equal(take_steps(AdamW([plain]), range(3)), take_steps(AdamW([last]), range(3)))


def test_autograd_sees_the_step():
    p = nn.Parameter(torch.ones(3))
    loss = (p * p).sum()
    take_steps(AdamW([p]), [0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"state": "int4"}, "float32, bf16, fp8 or int8"), ({"state": "int8:g32"}, "fp8 or int8"),
     ({"lr": -1}, "lr"), ({"eps": math.nan}, "eps"), ({"betas": (0.9, 1)}, "betas")],
)  # fmt: skip
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        AdamW(parameters(), **options)


def test_what_cannot_be_trained_is_refused():
    with pytest.raises(ValueError, match="prepare"):
        AdamW(parameters(torch.float16))
    with pytest.raises(ValueError, match="adapters"):
        AdamW([nn.Parameter(fb.quantize(torch.ones(2, 32), "int4"))])
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse"):
        AdamW(table.parameters()).step()
