"""Saving and loading tensors in fewbits' own format."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import FORMATS, assert_same_storage

import fewbits as fb


def test_every_format_comes_back(tmp_path):
    tensors = {format: fb.quantize(torch.randn(5, 70), format, "search") for format in FORMATS}
    tensors |= {
        "transposed": tensors["int4:g32"].T,
        "half": tensors["nf4:g64"].half(),
        "empty": fb.quantize(torch.ones(0, 3), "int4"),
        "scalar": fb.quantize(2.0, "int4"),
    }
    fb.save_tensors({**tensors, "ids": torch.arange(3)}, tmp_path / "t.safetensors")
    loaded = fb.load_tensors(tmp_path / "t.safetensors")
    assert loaded.pop("ids").tolist() == [0, 1, 2]
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same_storage(loaded[name], tensor)


def test_the_bytes_are_as_documented(tmp_path):
    q = fb.quantize([[1.0, -2.0, 3.0]], "int4:g2", scale=[[1.0, 0.5]])
    fb.save_tensors({"w": q}, tmp_path / "t")
    stored = load_file(tmp_path / "t")
    assert stored["w"].tolist() == [[[0xE1], [0x06]]]
    assert torch.equal(stored["w.scale"], torch.tensor([[1.0, 0.5]], dtype=torch.float16))


def test_nothing_is_overwritten_unasked(tmp_path):
    path = tmp_path / "t"
    fb.save_tensors({"a": torch.ones(1)}, path)
    with pytest.raises(FileExistsError):
        fb.save_tensors({"b": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="meta"):
        fb.save_tensors({"b": torch.ones(1, device="meta")}, path, overwrite=True)
    assert [*fb.load_tensors(path)] == ["a"]
    assert [*tmp_path.iterdir()] == [path]


def test_a_file_has_the_usual_permissions(tmp_path):
    fb.save_tensors({"a": torch.ones(1)}, tmp_path / "t")
    (tmp_path / "other").touch()
    assert (tmp_path / "t").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_name_that_clashes_with_a_part_is_refused(tmp_path):
    tensors = {"w": fb.quantize(torch.ones(4), "int4"), "w.scale": torch.ones(1)}
    with pytest.raises(ValueError, match="rename"):
        fb.save_tensors(tensors, tmp_path / "t")


def _describe(metadata, **changes):
    described = json.loads(metadata["fewbits.tensors"])
    metadata["fewbits.tensors"] = json.dumps({"w": described["w"] | changes})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, metadata: metadata.update({"fewbits.version": "99"}), "upgrade fewbits"),
        (lambda tensors, metadata: tensors.pop("w.scale"), "'w.scale' is missing"),
        (lambda tensors, metadata: tensors["w.scale"].fill_(torch.nan), "not finite"),
        (lambda tensors, metadata: _describe(metadata, shape=[4, 640]), "should be"),
        (lambda tensors, metadata: _describe(metadata, format="int9"), "unknown dtype"),
        (lambda tensors, metadata: _describe(metadata, dtype=None), "damaged"),
    ],
)
def test_damage_is_named(tmp_path, damage, cause):
    fb.save_tensors({"w": fb.quantize(torch.randn(4, 64), "int4")}, tmp_path / "t")
    tensors, metadata = load_file(tmp_path / "t"), safe_open(tmp_path / "t", "pt").metadata()
    damage(tensors, metadata)
    save_file(tensors, tmp_path / "damaged", metadata)
    with pytest.raises(ValueError, match=cause):
        fb.load_tensors(tmp_path / "damaged")


def test_a_truncated_or_missing_file_is_named(tmp_path):
    fb.save_tensors({"w": torch.ones(100)}, tmp_path / "t")
    (tmp_path / "cut").write_bytes((tmp_path / "t").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot read .*cut"):
        fb.load_tensors(tmp_path / "cut")
    with pytest.raises(FileNotFoundError, match="absent"):
        fb.load_tensors(tmp_path / "absent")
