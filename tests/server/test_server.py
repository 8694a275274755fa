import json
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import openai
import psutil
import pytest
import torch
import transformers
from served import served, wait_until
from starlette.testclient import TestClient
from tiny import byte_tokenizer, other_model, tiny_model

import fewbits as fb
from fewbits.server.listener import Listener

# The client marks plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 30_000  # A reply this long runs for long enough to be interrupted.
ENDLESS = {"max_tokens": CONTEXT - 1000, "logit_bias": {"64": 100}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "tiny"
    tiny_model(max_position_embeddings=CONTEXT).save_pretrained(source := path.with_name("float"))
    byte_tokenizer().save_pretrained(source)
    fb.save_model(fb.quantize_model(fb.load_model(source)), path)
    return path


@pytest.fixture(scope="module")
def server(folder):
    limits = "--context", CONTEXT, "--max-batch", 8, "--max-queue", 12, "--max-body", "100kB"
    with served(folder, *limits) as running:
        running.chat = partial(running.client.chat.completions.create, model="tiny", messages=HELLO)
        running.complete = partial(running.client.completions.create, model="tiny")
        running.load = lambda: [*running.http.get("/health").json().values()][1:]
        yield running
        running.process.kill()
        assert "Traceback" not in running.process.stderr.read()


def test_health_and_models(server, folder):
    assert server.http.get("/health", headers={"Authorization": ""}).status_code == 200
    assert [model.id for model in server.client.models.list()] == [str(folder)]
    assert server.client.models.retrieve("tiny").id == str(folder)


def test_a_chat_is_what_generate_gives_whole_or_streamed(server, folder):
    tokenizer = byte_tokenizer()
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    new = fb.generate(fb.load_model(folder), ids, 40, attention_mask=[1] * len(ids))[0, len(ids) :]
    options = {"temperature": 0, "max_completion_tokens": 40}
    whole = server.chat(**options)
    assert whole.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), len(new))
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == len(ids) - 1


def test_seeds_choices_and_stop_strings(server):
    letters = {str(token): 20 for token in range(64, 90)}
    ask = partial(server.complete, prompt="x", max_tokens=30, logit_bias=letters)
    first, second = (choice.text for choice in ask(seed=5, n=2).choices)
    assert first == ask(seed=5).choices[0].text != second != ask().choices[0].text
    stop = first[10:13]
    stopped = ask(seed=5, stop=[stop, "never"]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (first.partition(stop)[0], "stop")
    assert "".join(c.choices[0].text for c in ask(seed=5, stop=stop, stream=True)) == stopped.text


def test_log_probabilities_with_echo(server, folder):
    prompts = [[5, 6, 7, 8, 9], [70, 71]]
    answer = server.complete(prompt=prompts, max_tokens=0, echo=True, logprobs=2)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        with torch.no_grad():
            expected = fb.load_model(folder)(torch.tensor([prompt])).logits[0].log_softmax(-1)
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == byte_tokenizer().decode(prompt)
        assert scores.text_offset == [*range(len(prompt))]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        given = [float(row[token]) for row, token in zip(expected, prompt[1:], strict=False)]
        assert scores.token_logprobs[1:] == pytest.approx(given, abs=1e-5)
        assert max(scores.top_logprobs[1].values()) == pytest.approx(
            float(expected[0].max()), abs=1e-5
        )
    choice = server.chat(max_tokens=9, temperature=0, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob == e.logprob for e in entries)
    assert (
        bytes(b for e in entries for b in e.bytes).decode(errors="replace")
        == choice.message.content
    )


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"audio": {"voice": "x"}}, 400, "audio is refused"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format.type"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"stream_options": {"include_usage": True}}, 400, "stream_options"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, 400, "max_tokens"),
        ({"messages": IMAGE}, 400, "has no vision tower"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "has no content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "not JSON"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "not JSON"),
        ({"max_tokens": "9"}, 400, "max_tokens"),
        ({"stop": [""]}, 400, "stop.0"),
        ({"logit_bias": {"258": 1}}, 400, "from 0 to 257"),
        ({"n": 21}, 400, "holds 20 in all"),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, 400, "--context"),
        ({"model": "gpt-4"}, 404, "not 'gpt-4'"),
        ({"user": "x" * 100_000}, 413, "100,000 bytes"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(server, fields, status, cause):
    body = json.dumps({"messages": HELLO} | fields)
    response = server.http.post("/v1/chat/completions", content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


def test_other_mistakes_have_the_same_shape(server):
    post = partial(server.http.post, "/v1/completions")
    responses = [
        post(json={"prompt": "x"}, headers={"Authorization": "Bearer wrong"}),
        server.http.get("/v1/models", headers={"Authorization": ""}),
        post(content=b"{"),
        post(json=[1]),
        post(json={"prompt": []}),
        post(content=iter([b" " * 60_000] * 2)),
        server.http.post("/v1/embeddings", json={"input": "x"}),
        server.http.get("/v1/completions"),
        server.http.get("/v2"),
    ]
    assert [r.status_code for r in responses] == [401, 401, 400, 400, 400, 413, 400, 405, 404]
    assert all(response.json()["error"]["message"] for response in responses)
    assert post(content='\ufeff{"prompt": "x",\r\n"suffix": null}').status_code == 200


def test_a_full_queue_answers_at_once_and_disconnecting_frees_it(server):
    streams = [server.complete(prompt="x", stream=True, **ENDLESS) for _ in range(19)]
    body = json.dumps({"prompt": "x"} | ENDLESS)
    head = f"Host: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as waiting:
        waiting.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.load() == [8, 12])
        with pytest.raises(openai.RateLimitError):
            server.complete(prompt="x")
    wait_until(lambda: server.load() == [8, 11])
    for stream in streams:
        stream.close()
    wait_until(lambda: server.load() == [0, 0])


def test_200_mixed_requests_from_16_clients(server):
    chooser = random.Random(0)
    openings = ["".join(chooser.choices("abc ", k=length)) for length in (0, 20, 150, 400)]
    cases = [
        (chooser.choice(openings) + str(chooser.random()), chooser.randint(1, 40))
        for _ in range(40)
    ]

    def reply(case, kind):
        text, count = cases[case]
        options = {"max_tokens": count, "temperature": 0}
        if kind == "cancelled":
            with server.complete(prompt=text, stream=True, **ENDLESS) as stream:
                return next(stream) and None
        if kind == "bad":
            with pytest.raises(openai.BadRequestError):
                server.complete(prompt=text, logit_bias={"258": 1})
            return None
        if kind == "sampled":
            return server.complete(prompt=text, max_tokens=count) and None
        if case % 2:
            ask = partial(server.chat, messages=[{"role": "user", "content": text}], **options)
            if kind == "whole":
                return ask().choices[0].message.content
            return "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True))
        ask = partial(server.complete, prompt=text, **options)
        return "".join(
            c.choices[0].text for c in ([ask()] if kind == "whole" else ask(stream=True))
        )

    alone = [reply(case, "whole") for case in range(len(cases))]
    kinds = ["whole", "streamed"] * 3 + ["cancelled", "sampled", "bad"]
    memory = []
    with ThreadPoolExecutor(16) as clients:
        for _ in range(3):
            batch = [(chooser.randrange(len(cases)), chooser.choice(kinds)) for _ in range(200)]
            for (case, kind), text in zip(
                batch, clients.map(reply, *zip(*batch, strict=True)), strict=True
            ):
                assert text == (alone[case] if kind in ("whole", "streamed") else None)
            wait_until(lambda: server.load() == [0, 0])
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
    assert memory[-1] - memory[0] < 10e6


@pytest.mark.exhaustive
def test_sigterm_is_not_held_up_by_clients_that_stall(folder):
    body = json.dumps({"prompt": "x", "stream": True, "n": 4} | ENDLESS)
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
    whole = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    with served(folder, "--context", CONTEXT) as server, ExitStack() as stack:
        for sent in "", head, whole[:-9], whole:
            address = "127.0.0.1", server.http.base_url.port
            stack.enter_context(socket.create_connection(address)).sendall(sent.encode())
        wait_until(lambda: server.http.get("/health").json()["running"] == 4)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.process.stderr.read()


def test_embeddings(tmp_path):
    model, tokenizer = other_model("BertModel")[0], byte_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = ["A tensor", "has a dtype, too"]
    with served(tmp_path, "--name", "bert") as server, torch.no_grad():
        embed = partial(server.client.embeddings.create, model="bert")
        for answer in embed(input=texts), embed(input=texts, encoding_format="float"):
            assert answer.usage.total_tokens == len("".join(texts))
            for text, entry in zip(texts, answer.data, strict=True):
                mean = model(torch.tensor([tokenizer(text).input_ids]))[0][0].mean(0)
                assert torch.allclose(torch.tensor(entry.embedding), mean / mean.norm(), atol=1e-5)
        for fields, cause in (
            ({"input": "x" * 513}, "holds 512"),
            ({"input": "x", "dimensions": 33}, "dimensions"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                embed(**fields)
        with pytest.raises(openai.BadRequestError, match="only gives embeddings"):
            server.client.completions.create(model="bert", prompt="x")


@pytest.mark.parametrize(
    ("options", "has_key"),
    [((), False), (("--host", "0.0.0.0"), True), (("--host", "0.0.0.0", "--no-api-key"), False)],
)
def test_a_port_that_others_can_reach_gets_a_key(run, folder, monkeypatch, options, has_key):
    apps = []
    monkeypatch.delenv("FEWBITS_API_KEY", raising=False)
    monkeypatch.setattr(Listener, "run", lambda _, app, announce: apps.append(app))
    origin = "--allow-origin", "HTTPS://App.Example:443/", "--allow-host", "Proxy.Example:80"
    status, _, err = run("serve", folder, "--port", 0, *origin, *options)
    keys = re.findall(r"API key: (\w{32,})", err)
    assert (status, len(keys)) == (0, has_key)
    client = TestClient(apps[0], "http://proxy.example", headers={"Origin": "https://app.example"})
    assert client.get("/v1/models").status_code == (401 if has_key else 200)
    assert client.get("/v1/models", headers={"Authorization": f"Bearer {''.join(keys)}"}).is_success


def test_mistakes_in_the_command_are_refused_before_loading(run, folder, tmp_path):
    tiny_model().save_pretrained(other := tmp_path / "other")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(other)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            ("--port", taken.getsockname()[1]): "cannot listen",
            ("--port", 0, "--context", 10**6): f"from 2 to {CONTEXT}",
            ("--port", 0, "--draft", other): "another tokenizer",
            ("--port", 0, "--api-key", ""): "API key",
            ("--port", 0, "--api-key", "k", "--no-api-key"): "contradicts",
            ("--port", 0, "--allow-origin", "localhost:3000"): "not an origin",
            ("--port", 0, "--allow-host", "https://llm.example"): "not a host",
            ("--port", 0, "--max-body", "big"): "not a size",
            (other, "--name", "a"): "once for each model",
            (folder,): "two models have the name",
        }
        for options, cause in cases.items():
            status, _, err = run("serve", folder, *options)
            assert (status, cause in err) == (1, True), err
