"""A file that the hub does not deliver is blamed on the true cause, and not on the model."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants
from tiny import tiny_model

import fewbits as fb
from fewbits.models import load
from fewbits.utils.digests import digest_of

NAME, COMMIT = "someone/model", "a" * 40


@pytest.fixture
def hub(tmp_path, tiny_folder, monkeypatch):
    """A hub on this machine, which serves the files of `folder` but answers as `refusals` say."""
    state = SimpleNamespace(folder=shutil.copytree(tiny_folder, tmp_path / "remote"), refusals={})
    state.commit = COMMIT

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, data = self.path.split("?")[0].rpartition("/")[2], b""
            status, code = state.refusals.get(name, (200, ""))
            if "/api/" in self.path:
                data = json.dumps(self.listing()).encode()
            elif status == 200 and (state.folder / name).is_file():
                data = (state.folder / name).read_bytes()
            elif status == 200:
                status, code = 404, "EntryNotFound"
            self.send_response(status)
            headers = {"X-Repo-Commit": state.commit, "X-Error-Code": code, "ETag": digest_of(data)}
            for item in (headers | {"Content-Length": len(data)}).items():
                self.send_header(*item)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def listing(self):
            files = [*state.folder.iterdir()]
            if "/tree/" not in self.path:
                return {
                    "id": NAME,
                    "sha": state.commit,
                    "siblings": [{"rfilename": x.name} for x in files],
                }
            if "additional_chat_templates" in self.path:
                return []
            return [
                {
                    "type": "file",
                    "path": x.name,
                    "size": x.stat().st_size,
                    "oid": digest_of(x.read_bytes()),
                }
                for x in files
            ]

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps its first address.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")

        def go_offline(*cached):
            for name in cached:
                huggingface_hub.hf_hub_download(NAME, name)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

        state.go_offline = go_offline
        yield state
        server.shutdown()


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
    hub.refusals["config.json"] = 503, ""
    assert fb.load_model(NAME).name_or_path.endswith(COMMIT)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_damage_is_found_in_a_hub_model(hub, tmp_path, tiny_folder, name):
    hub.folder = tmp_path / "quantized"
    fb.save_model(fb.quantize_model(fb.load_model(tiny_folder)), hub.folder)
    path = hub.folder / name
    path.write_bytes(path.read_bytes()[:-10] + bytes(10))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        fb.load_model(NAME)
