"""The memory that fewbits plans on, in cgroups that are laid out as the kernel does it."""

import proclimits
import psutil
import pytest
from tiny import byte_tokenizer, tiny_model

import fewbits as fb
from fewbits.utils.limits import memory_limit

# The file system, the process's line, the files of the limit and the usage, and no limit.
V1 = "cgroup cgroup rw,memory", "4:memory:", "limit_in_bytes", "usage_in_bytes", 2**63 - 4096
V2 = "cgroup2 cgroup2 rw", "0::", "max", "current", "max"


@pytest.fixture(params=[V1, V2], ids=["v1", "v2"])
def set_limit(request, tmp_path, monkeypatch):
    """Puts the process in a container whose pod has the limit."""
    system, line, limit_name, usage_name, unlimited = request.param
    (container := tmp_path / "pod" / "container").mkdir(parents=True)
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 / {tmp_path} rw - {system}\n")
    (tmp_path / "cgroup").write_text(f"{line}/pod/container\n")
    monkeypatch.setattr("proclimits._cgroup._PROC_SELF_MOUNTINFO", tmp_path / "mountinfo")
    monkeypatch.setattr("proclimits._cgroup._PROC_SELF_CGROUP", tmp_path / "cgroup")
    monkeypatch.delattr("os.sysconf")  # as on Windows

    def set_limit(limit):
        for group, value in (container, unlimited), (container.parent, limit or unlimited):
            (group / f"memory.{limit_name}").write_text(f"{value}\n")
            (group / f"memory.{usage_name}").write_text("4096\n")
            (group / "memory.stat").write_text("inactive_file 0\ntotal_inactive_file 0\n")
        proclimits.clear_cache()

    yield set_limit
    proclimits.clear_cache()


def test_the_limit_is_the_containers_or_else_the_machines(set_limit):
    set_limit(None)
    assert memory_limit() == psutil.virtual_memory().total
    set_limit(200_000_000)
    assert memory_limit() == 200_000_000


def test_the_cache_gets_half_of_what_the_weights_leave(set_limit):
    model = tiny_model()
    weights = sum(weight.nbytes for weight in model.parameters())
    set_limit(weights + 2_000_000)
    with fb.Engine(model, byte_tokenizer()) as engine:
        assert engine._engine.cache_memory == 1_000_000
    set_limit(weights)
    with pytest.raises(ValueError, match="what the weights leave"):
        fb.Engine(model, byte_tokenizer())
