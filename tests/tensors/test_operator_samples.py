"""torch's own operator samples give the same on packed tensors as on their decoded values."""

import json

import pytest
from support import run_script


def swept(*arguments):
    """Runs the sweep in a new process, because torch's test helpers change global settings."""
    report = json.loads(run_script("operator_sweep.py", *arguments).splitlines()[-1])
    assert not report["faults"], "\n".join(report["faults"])
    return report["counts"]


@pytest.mark.exhaustive
def test_a_sample_of_every_operator():
    counts = swept(1, 1)
    # The rest take no tensor that can be packed, or do not run on a CPU.
    assert counts["operators compared"] >= 630
    assert counts["compared"] >= 3600


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_many_samples_of_every_operator(part):
    assert swept(6, 4, part, 8)["compared"] >= 4000
