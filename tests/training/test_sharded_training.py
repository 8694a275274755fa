"""Compares training on two gloo ranks, over loopback, with training in one process."""

from pathlib import Path

import pytest
import torch
from sharded_training import CASES, Run
from support import relative_error, under_two_ranks

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.xdist_group("ranks"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    under_two_ranks(Path(__file__).parents[1] / "helpers/sharded_training.py", folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_as_one_process_does(case, ranks, folder):
    start, alone = Run(case).train([]), Run(case).train(range(4))
    limit = 0.05 if case == "every role" else 1e-3
    for way in "ddp", "fsdp":
        assert torch.equal(ranks[0][case, way], ranks[1][case, way])
        assert relative_error(ranks[0][case, way] - start, alone - start) < limit
    assert torch.equal(ranks[0][case, "resumed"], ranks[0][case, "fsdp"])
    resumed_alone = Run(case).load(folder / case).train(range(2, 4))
    assert relative_error(resumed_alone - start, alone - start) < limit


def test_packed_weights_are_sharded_and_travel_as_bytes(ranks):
    weight = Run("qlora").base.model.layers[0].mlp.up_proj.base_layer.weight
    for facts in (rank["packed"] for rank in ranks):
        assert torch.equal(facts.pop("codes"), weight.codes())
        assert facts == {"is packed": True, "bytes after": 0, "carried as": {"torch.uint8"}}


def test_one_ranks_nan_makes_all_skip_the_step(ranks):
    assert [rank["skipped"] for rank in ranks] == [True, True]
