"""A file that the hub does not deliver is blamed on the true cause, and not on the model."""

import shutil
from unittest import mock

import pytest
from mock_hub import NAME, mock_hub
from tiny import tiny_model

import fewbits as fb
from fewbits.models import load


@pytest.fixture
def hub(tmp_path, tiny_folder, monkeypatch):
    with mock_hub(shutil.copytree(tiny_folder, tmp_path / "remote"), monkeypatch) as state:
        yield state


def test_only_the_config_is_cached(hub, run):
    hub.go_offline("config.json")
    with pytest.raises(OSError, match=f"model.safetensors of {NAME} is not in the cache"):
        fb.load_model(NAME)
    for command in ("inspect",), ("quantize", "-o", "out"), ("generate", "Hello"):
        status, _, err = run(command[0], NAME, *command[1:])
        assert status == 1
        assert "check the network connection" in err, command


def test_the_tokenizer_is_not_cached(hub, run):
    hub.go_offline("config.json", "model.safetensors")
    assert fb.load_model(NAME).num_parameters() == tiny_model().num_parameters()
    for command in ("convert", "--to", "float", "-o", "out"), ("generate", "Hello"):
        assert f"json of {NAME} is not in the cache" in run(command[0], NAME, *command[1:])[2]


def test_a_shard_is_not_cached(hub):
    (hub.folder / "model.safetensors").unlink()
    tiny_model().save_pretrained(hub.folder, max_shard_size="200KB")
    first, second, *_ = sorted(path.name for path in hub.folder.glob("*.safetensors"))
    hub.go_offline("config.json", "model.safetensors.index.json", first)
    with pytest.raises(OSError, match=f"{second} of {NAME} is not in the cache"):
        fb.load_model(NAME)


def test_a_model_that_really_has_no_safetensors(hub):
    (hub.folder / "model.safetensors").unlink()
    for _ in "online", "offline":
        with pytest.raises(FileNotFoundError, match="has no safetensors"):
            fb.load_model(NAME)
        hub.go_offline()


def test_a_cached_start_follows_the_hubs_revision(hub, run):
    def start():
        with mock.patch.object(load, "load_model", wraps=load.load_model) as loads:
            options = "--weights", "int8", "--method", "nearest", "--max-new-tokens", 12
            return run("generate", NAME, "Hi", *options)[1], loads.called

    first = start()[0]
    assert start() == (first, False)
    tiny_model(initializer_range=0.3).save_pretrained(hub.folder)
    hub.commit = "b" * 40
    second = start()[0]
    assert second != first
    hub.go_offline()
    assert start() == (second, False)


def test_gated_weights(hub):
    hub.refusals["model.safetensors"] = 401, "GatedRepo"
    with pytest.raises(PermissionError, match="is gated"):
        fb.load_model(NAME)


def test_a_model_that_does_not_exist(hub):
    hub.refusals["config.json"] = 404, "RepoNotFound"
    with pytest.raises(FileNotFoundError, match="the hub has no such model"):
        fb.load_model(NAME)


def test_the_cache_serves_while_the_hub_is_down(hub):
    fb.load_model(NAME)
    hub.is_down = True
    hub.requests.clear()
    assert fb.load_model(NAME).name_or_path == NAME
    assert len(hub.requests) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_damage_is_found_in_a_hub_model(hub, tmp_path, tiny_folder, name):
    hub.folder = tmp_path / "quantized"
    fb.save_model(fb.quantize_model(fb.load_model(tiny_folder)), hub.folder)
    path = hub.folder / name
    path.write_bytes(path.read_bytes()[:-10] + bytes(10))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        fb.load_model(NAME)
