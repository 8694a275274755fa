"""Allocation under a limit on time as well as on size, against trying every choice."""

import itertools
import random

import pytest

import fewbits as fb
from fewbits.algorithms.allocation import Limit, Option, ParetoFrontier

FORMATS = [fb.Format(f"int{bits}") for bits in range(2, 6)]


@pytest.mark.parametrize("seed", range(5))
def test_a_second_limit_is_kept_at_little_more_than_the_least_loss(seed):
    rng, names = random.Random(seed), "abcdefg"
    weights = {name: rng.uniform(1, 4) for name in names}
    options = {
        name: [Option(f, f.dtype.bits, weights[name] / 2**f.dtype.bits) for f in FORMATS]
        for name in names
    }
    time = Limit({name: {f: rng.uniform(1, 2) for f in FORMATS} for name in names}, 10)

    def loss(allocation):
        return sum(option.loss for option in allocation.values())

    def fits(allocation):
        return sum(o.bytes for o in allocation.values()) <= 26 and time.share_used(allocation) <= 1

    every = (dict(zip(names, each, strict=True)) for each in itertools.product(*options.values()))
    chosen = ParetoFrontier(options).best_within_all(26, [time])
    assert fits(chosen)
    assert loss(chosen) <= 1.15 * min(map(loss, filter(fits, every)))
