"""A hub on this machine, for the real client to talk to."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants

from fewbits.utils.digests import digest_of

NAME, COMMIT = "someone/model", "a" * 40
_PATH = re.compile(rf"(/api/models)?/{NAME}(?:/(?:revision|resolve)/([^/]+)(?:/(.*))?)?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, data = self.answer(self.server.state)
        self.send_response(status)
        for item in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*item)
        self.end_headers()
        with suppress(ConnectionError):  # A client may want only the start.
            self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def answer(self, state):
        state.requests.append(self.path)
        if state.is_down:
            return 503, {}, b""
        if not (match := _PATH.fullmatch(self.path.split("?")[0])):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revisions = {"main": (state.commit, state.folder)} | state.revisions
        revisions |= {commit: (commit, folder) for commit, folder in revisions.values()}
        if (revision := unquote(match[2] or "main")) not in revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, folder = revisions[revision]
        if match[1]:
            paths = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": x} for x in paths]}
            return 200, {}, json.dumps(info).encode()
        name, headers = unquote(match[3]), {"X-Repo-Commit": commit}
        if name in state.refusals or not (folder / name).is_file():
            status, code = state.refusals.get(name, (404, "EntryNotFound"))
            return status, headers | {"X-Error-Code": code}, b""
        data = (folder / name).read_bytes()
        headers["ETag"] = digest_of(data)
        if state.has_ranges and (span := self.headers["Range"]):
            first, last = map(int, re.findall(r"\d+", span))
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            state.ranged += len(data[first : last + 1])
            return 206, headers, data[first : last + 1]
        if self.command == "GET":
            state.sent.append(name)
        return 200, headers, data

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(folder, monkeypatch):
    """Serves `folder` as the main branch of `NAME`, with a cache beside it.

    In the state that it yields, `revisions` maps other names to a commit and a folder, and
    `refusals` maps files to a status and an error code. `sent` lists the files that were sent
    whole, and `ranged` counts the bytes of the rest.
    """
    state = SimpleNamespace(folder=folder, commit=COMMIT, revisions={}, refusals={}, is_down=False)
    state.requests, state.sent, state.ranged, state.has_ranges = [], [], 0, True
    state.cache = folder.with_name("hub-cache")

    def go_offline(*cached):
        for name in cached:
            huggingface_hub.hf_hub_download(NAME, name)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.state, state.go_offline = state, go_offline
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", address)  # These are for child processes.
        monkeypatch.setenv("HF_HUB_CACHE", str(state.cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield state
        finally:
            server.shutdown()
