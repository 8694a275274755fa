"""Images in each protocol, and the addresses that the server does and does not fetch."""

import base64
import io
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest import mock

import pytest
from served import app_client
from vision_models import asked, picture, save_tiny_vlm

from fewbits.checkpoints.images import load_processor
from fewbits.cli.running import Loading
from fewbits.cli.serving import Offer
from fewbits.runtime.engine import Limits


def encoded(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    """Gives the served model, and what transformers replies about two pictures."""
    model = save_tiny_vlm(folder := tmp_path_factory.mktemp("vlm"), "qwen3_5")
    inputs = asked(processor := load_processor(folder), picture(0), picture(1), question="What?")
    ids = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    with Offer([str(folder)], None, "auto", Loading()) as offer:
        ((served, _),) = offer.start(Limits(None, 2, 2))
        yield served.model, processor.tokenizer.decode(ids, skip_special_tokens=True)


def chat(http, *urls, text="What?"):
    parts = [
        *({"type": "image_url", "image_url": {"url": x}} for x in urls),
        {"type": "text", "text": text},
    ]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 8, "temperature": 0}
    answer = http.post("/v1/chat/completions", json=body).json()
    return (
        answer["error"]["message"]
        if "error" in answer
        else answer["choices"][0]["message"]["content"]
    )


def test_each_protocol_shows_images_and_the_tower_runs_once(vlm):
    (model, expected), data = vlm, [encoded(0), encoded(1)]
    urls = [f"data:image/png;base64,{each}" for each in data]
    with app_client(model) as http, mock.patch.object(model, "_tower", wraps=model._tower) as tower:
        assert "tokens" in chat(http, *urls, text="word " * 9999)
        assert tower.call_count == 0
        assert chat(http, *urls) == expected != chat(http, *urls[::-1])
        parts = [
            *({"type": "input_image", "image_url": x} for x in urls),
            {"type": "input_text", "text": "What?"},
        ]
        body = {
            "input": [{"role": "user", "content": parts}],
            "max_output_tokens": 8,
            "temperature": 0,
        }
        assert (
            http.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"]
            == expected
        )
        sources = ({"type": "base64", "media_type": "image/png", "data": each} for each in data)
        parts = [
            *({"type": "image", "source": x} for x in sources),
            {"type": "text", "text": "What?"},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 8, "temperature": 0}
        assert http.post("/v1/messages", json=body).json()["content"][0]["text"] == expected
        assert tower.call_count == 2
        assert chat(http, urls[0], "data:image/png;base64,!") == "image 2 is not valid base64"
        assert "image 1 is not an image" in chat(http, "data:image/png;base64,AAAA")


def test_an_address_is_fetched_only_from_an_allowed_host(vlm, tmp_path):
    (model, expected), paths = vlm, []
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "folder").mkdir()
    (tmp_path / "large").write_bytes(bytes(4_000_001))

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as files:
        Thread(target=files.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{files.server_port}"
        with app_client(model) as closed, app_client(model, image_hosts={"127.0.0.1"}) as allowed:
            assert "--allow-image-host" in chat(closed, f"{root}/0.png")
            for url in root.replace("127.0.0.1", "localhost"), (tmp_path / "0.png").as_uri():
                assert "--allow-image-host" in chat(allowed, url)
            assert paths == []
            assert chat(allowed, f"{root}/0.png", f"{root}/1.png") == expected
            assert "its status is 301" in chat(allowed, f"{root}/folder")
            assert "over 4,000,000 bytes" in chat(allowed, f"{root}/large")
        files.shutdown()
