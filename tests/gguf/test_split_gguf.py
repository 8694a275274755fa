"""GGUF files in several parts, as the gguf package splits them."""

import json
import shutil

import gguf
import pytest
import strangers
import torch
from strangers import split
from tiny import logits

import fewbits as fb
from fewbits.checkpoints.sources import weight_bytes


@pytest.fixture
def parts(run):
    strangers.write_gguf("whole.gguf", gguf.GGMLQuantizationType.Q4_0)
    return split("whole.gguf", "m")


def test_any_part_opens_the_whole(run, parts):
    expected = logits(fb.load_model("whole.gguf"))
    listing = json.loads(run("inspect", "whole.gguf", "--json", "--tensors")[1])
    bare_first = split("whole.gguf", "bare", small_first_shard=True)
    assert (len(parts), len(bare_first)) == (3, 4)
    for part in *parts, bare_first[0]:
        assert torch.equal(logits(fb.load_model(part)), expected)
        found = json.loads(run("inspect", part, "--json", "--tensors")[1])
        assert found["tensors"] == listing["tensors"]
    assert weight_bytes(parts[1]) == sum(part.stat().st_size for part in parts)
    assert run("convert", parts[2], "--to", "fewbits", "-o", "ours")[0] == 0
    assert torch.equal(logits(fb.load_model("ours")), expected)


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        (None, "is missing"),
        (lambda: "m-00001-of-00003.gguf", "holds part 1"),
        (lambda: "whole.gguf", "not parts of one file"),
        (lambda: split("whole.gguf", "other", most=4)[1], "not parts of one file"),
        (lambda: split("whole.gguf", "other", drop=1)[1], "not parts of one file"),
        (lambda: split("whole.gguf", "other", most=6)[1], "both hold"),
    ],
)
def test_a_wrong_part_is_named(run, parts, replacement, cause):
    if replacement:
        shutil.copy(replacement(), parts[1])
    else:
        parts[1].unlink()
    status, _, err = run("inspect", parts[2])
    assert status
    assert cause in err
    assert parts[1].name in err


def test_a_renamed_part_is_refused(run, parts):
    status, _, err = run("inspect", parts[0].rename("first.gguf"))
    assert status
    assert "NAME-00001-of-00003.gguf" in err


def test_no_part_of_the_source_is_overwritten(run, parts):
    status, _, err = run("convert", parts[0], "--to", "gguf", "-o", parts[1], "--overwrite")
    assert status
    assert "being read" in err
