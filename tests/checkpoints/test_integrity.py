"""Damage to anything that fewbits saved is an error that names the file."""

import json
import re
import shutil
import warnings
from unittest.mock import Mock

import pytest
import torch
import transformers
import xxhash
from odd_models import edit_weights
from safetensors import safe_open
from tiny import logits, tiny_model

import fewbits as fb
import fewbits.hf
from fewbits.checkpoints.integrity import MANIFEST
from fewbits.workflows.source_model import SourceModel

NEAREST = "--method", "nearest"


@pytest.fixture(scope="module")
def model(tiny_folder):
    return fb.quantize_model(fb.load_model(tiny_folder), "int4", "nearest")


@pytest.fixture
def folder(model, tmp_path):
    fb.save_model(model, tmp_path / "saved")
    return tmp_path / "saved"


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def assert_refused(folder, name):
    for load in fb.load_model, transformers.AutoModelForCausalLM.from_pretrained:
        with pytest.raises(ValueError, match=re.escape(name)):
            load(folder)


@pytest.mark.parametrize("damage", [flip, zero_half, cut])
def test_damaged_weights(folder, damage):
    damage(folder / "model.safetensors")
    assert_refused(folder, "model.safetensors")


def test_a_flipped_bit_anywhere_in_a_file_of_tensors(tmp_path):
    path = tmp_path / "file.safetensors"
    fb.save_tensors({"w": fb.quantize(torch.randn(2, 32), "int4"), "b": torch.ones(2)}, path)
    whole = path.read_bytes()
    key = whole.index(b"fewbits.digest")
    # Without its key the digest is lost, but then all else is whole.
    for at in {*range(len(whole))} - {*range(key, key + len("fewbits.digest"))}:
        path.write_bytes(whole)
        flip(path, at)
        with pytest.raises(ValueError, match=r"file\.safetensors"):
            fb.load_tensors(path)


def test_a_flipped_bit_in_a_models_header(folder):
    whole = (path := folder / "model.safetensors").read_bytes()
    for text in b"fewbits.digest", b"norm.weight", b"up_proj.weight.scale", b"int8:g32":
        path.write_bytes(whole)
        flip(path, whole.rindex(text) + 1)
        with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
            fb.load_model(folder)


def test_the_digests_are_as_documented(folder):
    listed = json.loads((folder / MANIFEST).read_text())["files"]
    assert listed.keys() == {path.name for path in folder.iterdir()} - {MANIFEST}
    own = safe_open(folder / "model.safetensors", "pt").metadata()["fewbits.digest"]
    for name, entry in listed.items():
        data = (folder / name).read_bytes().replace(own.encode(), b"0" * 16)
        assert entry == {"bytes": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}


def test_a_damaged_shard_or_one_of_another_model(model, tmp_path):
    other = fb.quantize_model(tiny_model(initializer_range=0.2), "int4", "nearest")
    model.save_pretrained(tmp_path / "ours", max_shard_size="30KB")
    other.save_pretrained(tmp_path / "other", max_shard_size="30KB")
    shard = sorted((tmp_path / "ours").glob("*.safetensors"))[1]
    flip(shard)
    assert_refused(tmp_path / "ours", shard.name)
    shutil.copy(tmp_path / "other" / shard.name, shard)
    assert_refused(tmp_path / "ours", f"{shard.name} is damaged, or is a shard of another")


def test_a_variant_has_a_digest(model, tmp_path):
    model.save_pretrained(tmp_path, variant="small")
    flip(tmp_path / "model.small.safetensors")
    with pytest.raises(ValueError, match=r"model\.small\.safetensors is damaged"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, variant="small")


def test_what_is_pushed_has_digests(model, tmp_path, monkeypatch):
    def upload(self, saved, repo_id, *args, **kwargs):
        shutil.copytree(saved, tmp_path / repo_id)

    hub = transformers.utils.hub
    monkeypatch.setattr(hub.PushToHubMixin, "_upload_modified_files", upload)
    monkeypatch.setattr(hub, "create_and_tag_model_card", lambda *_, **__: Mock())
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, x, **__: Mock(repo_id=x))
    model.save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="pushed")
    assert (tmp_path / "pushed" / MANIFEST).read_text() == (
        tmp_path / "local" / MANIFEST
    ).read_text()


@pytest.mark.parametrize("kind", ["fewbits", "compressed-tensors", "float"])
def test_every_command_finds_damage(quantize, run, tiny_folder, tmp_path, kind):
    quantize("--to", kind, *NEAREST)
    flip(tmp_path / "out/model.safetensors")
    commands = [
        ("inspect", "out"),
        ("inspect", "out/model.safetensors"),
        ("generate", "out", "Hello"),
        ("convert", "out", "--to", "float", "-o", "next"),
        ("compare", tiny_folder, "out"),
    ]
    if kind == "float":
        commands += [("quantize", "out", "-o", "next", x) for x in ("--stream", "--no-stream")]
    for command in commands:
        status, out, err = run(*command)
        assert (status, out) == (1, ""), command
        assert "model.safetensors is damaged" in err
    assert not (tmp_path / "next").exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tokenizer.json", lambda path: flip(path, path.read_bytes().index(b'"a"') + 1)),
        ("tokenizer.json", cut),
        ("tokenizer_config.json", zero_half),
        ("chat_template.jinja", zero_half),
        (MANIFEST, cut),
    ],
)
def test_other_damaged_files(run, folder, name, damage):
    damage(folder / name)
    assert_refused(folder, f"{name} is damaged")
    assert f"{name} is damaged" in run("generate", folder, "Hello")[2]


def test_a_damaged_binary_file_that_came_with_the_model(tiny_folder, tmp_path):
    (shutil.copytree(tiny_folder, tmp_path / "source") / "spiece.model").write_bytes(b"pieces")
    fb.save_model(fb.quantize_model(fb.load_model(tmp_path / "source")), tmp_path / "out")
    flip(tmp_path / "out/spiece.model")
    assert_refused(tmp_path / "out", "spiece.model is damaged")


def test_line_ends_that_git_changed_and_a_missing_manifest_are_no_damage(model, folder):
    for path in folder.glob("*.j*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with warnings.catch_warnings(action="error"):
        assert torch.equal(logits(fb.load_model(folder)), logits(model))
        (folder / MANIFEST).unlink()
        assert torch.equal(logits(fb.load_model(folder)), logits(model))
    flip(folder / "model.safetensors")
    assert_refused(folder, "model.safetensors is damaged")


def test_files_that_another_program_saved_again_load(quantize, tmp_path):
    quantize("--to", "float", *NEAREST)
    edit_weights(tmp_path / "out", lambda tensors: tensors["model.norm.weight"].zero_())
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("out")
    with pytest.warns(UserWarning, match="has changed since") as caught:
        assert not logits(fb.load_model("out")).any()
    assert len(caught) == 2


def test_a_pointer_of_git_lfs_is_named(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        fb.load_model(folder)


def test_a_damaged_journal_costs_only_its_steps(quantize, tmp_path, monkeypatch):
    def interrupt(*args, real=SourceModel.quantized, **kwargs):
        real(*args, **kwargs)
        raise OSError("interrupted")

    quantize(output="unbroken")
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="interrupted"):  # noqa: PT012
        patch.setattr(SourceModel, "quantized", interrupt)
        quantize()
    journal = (tmp_path / ".out.fewbits-partial").rename(tmp_path / "journal")
    steps = sorted(path.relative_to(journal) for path in journal.rglob("*.safetensors"))
    assert len(steps) > 3
    for index, step in enumerate(steps):
        damage = [lambda path: path.write_bytes(b""), flip, cut][index % 3]
        damage(shutil.copytree(journal, tmp_path / f".{index}.fewbits-partial") / step)
        quantize(output=index)
        saved = [tmp_path / name / "model.safetensors" for name in ("unbroken", str(index))]
        assert saved[0].read_bytes() == saved[1].read_bytes(), step
