"""The openai and anthropic packages, at their default settings, against a model that was taught."""

import io
import json
import re
import signal
import sys
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import torch
import transformers
from embedders import TEXTS, classic, save_bert
from prometheus_client.parser import text_string_to_metric_families
from sentence_transformers import CrossEncoder
from served import served, wait_until
from taught import ANSWERS, QUESTION, REASONING, SCHEMA, save_taught_model

import fewbits as fb

ASKED = [{"role": "user", "content": QUESTION}]
FUNCTION = {"name": "weather", "parameters": SCHEMA}
OSLO = {"city": "Oslo"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    model = fb.quantize_model(
        fb.load_model(save_taught_model(root / "float")), "int8:g32", "nearest"
    )
    fb.save_model(model, root / "taught")
    return root / "taught"


@pytest.fixture(scope="module")
def server(folder):
    others = save_bert(folder.with_name("embedder")), classic(folder.with_name("reranker"))
    with served(folder, *others, folder.with_name("float")) as running:
        yield running


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("result", ANSWERS)
def test_a_tool_loop_in_chat_completions(server, result, streams):
    strict = {"name": "weather", "parameters": SCHEMA, "strict": True}
    fields = {"model": "taught", "tools": [{"type": "function", "function": strict}]}

    def reply(messages):
        if not streams:
            return server.client.chat.completions.create(messages=messages, **fields).choices[0]
        with server.client.chat.completions.stream(messages=messages, **fields) as stream:
            return stream.get_final_completion().choices[0]

    first = reply(ASKED)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", REASONING)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", OSLO)
    last = reply(
        [*ASKED, first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    )
    assert (last.message.content, last.finish_reason) == (ANSWERS[result], "stop")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("result", ANSWERS)
def test_a_tool_loop_in_responses(server, result, streams):
    fields = {"model": "taught", "tools": [{"type": "function", **FUNCTION}]}

    def reply(items):
        if not streams:
            return server.client.responses.create(input=items, **fields)
        with server.client.responses.stream(input=items, **fields) as stream:
            return stream.get_final_response()

    thought, call = (first := reply(QUESTION)).output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (
        REASONING,
        "weather",
        OSLO,
    )
    last = reply(
        [
            *ASKED,
            *first.output,
            {"type": "function_call_output", "call_id": call.call_id, "output": result},
        ]
    )
    assert (last.output_text, last.status) == (ANSWERS[result], "completed")
    assert last.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("result", ANSWERS)
def test_a_tool_loop_in_messages(server, result, thinks, streams):
    fields = {"model": "taught", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    fields |= {"thinking": {"type": "adaptive"}} if thinks else {}

    def reply(messages):
        if not streams:
            return server.anthropic.messages.create(messages=messages, max_tokens=200, **fields)
        with server.anthropic.messages.stream(
            messages=messages, max_tokens=200, **fields
        ) as stream:
            return stream.get_final_message()

    *thoughts, call = (first := reply(ASKED)).content
    assert [each.thinking for each in thoughts] == [REASONING] * thinks
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", OSLO)
    answered = {"type": "tool_result", "tool_use_id": call.id, "content": result}
    later = [
        *ASKED,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [answered]},
    ]
    last = reply(later)
    assert ([each.text for each in last.content], last.stop_reason) == (
        [ANSWERS[result]],
        "end_turn",
    )
    counted = server.anthropic.messages.count_tokens(messages=later, **fields).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens


def test_anthropics_own_tool_runner(server):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        return "sun" if city == "Oslo" else "rain"

    fields = {"model": "taught", "messages": ASKED, "tools": [weather], "max_tokens": 200}
    assert (
        server.anthropic.beta.messages.tool_runner(**fields).until_done().content[0].text == "Dry."
    )


def test_each_client_parses_structured_output(server):
    class Sky(pydantic.BaseModel):
        colour: Literal["blue", "grey"]
        is_wet: bool

    off = {"model": "taught", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    chat = server.client.chat.completions.parse(messages=ASKED, response_format=Sky, **off)
    response = server.client.responses.parse(input=QUESTION, text_format=Sky, **off)
    assert isinstance(chat.choices[0].message.parsed, Sky)
    assert isinstance(response.output_parsed, Sky)
    format = {
        "format": {
            "type": "json_schema",
            "schema": Sky.model_json_schema() | {"additionalProperties": False},
        }
    }
    message = server.anthropic.messages.create(
        messages=ASKED, output_config=format, max_tokens=99, **off
    )
    Sky.model_validate_json(message.content[0].text)


def test_the_engine_runs_the_same_loop(folder):
    def weather(city: str):
        """Tells the weather.

        Args:
            city: Where.
        """

    with fb.Engine(
        fb.load_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ) as engine:
        first = engine.chat(ASKED, tools=[weather]).result()
        (call,) = first.tool_calls
        assert (first.reasoning, call.name, json.loads(call.arguments)) == (
            REASONING,
            "weather",
            OSLO,
        )
        later = [*ASKED, first.message, {"role": "tool", "tool_call_id": call.id, "content": "sun"}]
        assert "".join(engine.chat(later, tools=[weather])) == "Dry."
        some = {"mode": "required", "tools": [{"function": {"name": "weather"}}]}
        options = {"tools": [weather], "parallel_tool_calls": False, "reasoning_effort": "none"}
        for choice in "weather", weather, {"type": "allowed_tools", "allowed_tools": some}:
            again = engine.chat(later, 99, tool_choice=choice, **options)
            assert [each.name for each in again.result().tool_calls] == ["weather"]
        with pytest.raises(ValueError, match="goes through its processor"):
            engine.chat([{"role": "user", "content": [{"type": "image"}]}])


def test_the_commands_keep_reasoning_out_of_the_answer(run, folder, monkeypatch):
    # The template shows its one tool by name, so this model needs none to be offered.
    for name in (
        "chat_template.jinja",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        data = (folder.with_name("float") / name).read_bytes()
        with open(name, "wb") as file:  # noqa: PTH123
            file.write(b"weather" + data if "jinja" in name else data)
    _, out, err = run("generate", ".", QUESTION)
    assert (out.startswith("<tool_call>"), f"\n{REASONING}\n\n" in err) == (True, True)
    assert run("generate", ".", QUESTION, "--no-think")[1] == out
    assert json.loads(run("generate", ".", QUESTION, "--json")[1])["reasoning"] == REASONING
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{QUESTION}\n/reset\n/think off\n{QUESTION}\n"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, twice, err = run("chat", ".")
    assert twice == f"{out}\n" * 2
    assert "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[22m", err)) == REASONING


def test_several_models_are_told_apart(server, folder):
    names = [str(folder.with_name(name)) for name in ("taught", "embedder", "reranker", "float")]
    assert [each.id for each in server.client.models.list()] == names
    assert [each.id for each in server.anthropic.models.list()] == names
    assert (
        server.client.chat.completions.create(model="float", messages=ASKED, max_tokens=1).model
        == names[3]
    )
    # Without a name, a route takes the first model that can serve it.
    assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == names[1]
    with pytest.raises(openai.BadRequestError, match=f"only generates text.*ask for '{names[1]}'"):
        server.client.embeddings.create(model="taught", input="a")
    with pytest.raises(anthropic.NotFoundError, match="has the models") as raised:
        server.anthropic.messages.create(model="claude", messages=ASKED, max_tokens=1)
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_dimensions_and_truncation(server):
    def embed(text, **fields):
        answer = server.client.embeddings.create(model="embedder", input=text, extra_body=fields)
        return torch.tensor(answer.data[0].embedding), answer.usage.prompt_tokens

    whole, short = embed("a cat")[0], embed("a cat", dimensions=8)[0]
    torch.testing.assert_close(short, whole[:8] / whole[:8].norm())
    with pytest.raises(openai.BadRequestError, match="too long"):
        embed("cat " * 200)
    assert (
        embed("cat " * 200, truncate=True)[1]
        == embed("cat " * 200, truncate_prompt_tokens=-1)[1]
        == 128
    )
    torch.testing.assert_close(embed("a cat far", truncate_prompt_tokens=4), (whole, 4))


def test_rerank(server, folder):
    scores = CrossEncoder(str(folder.with_name("reranker"))).predict([("a cat", x) for x in TEXTS])
    body = {"query": "a cat", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    results = server.http.post("/v1/rerank", json=body | {"return_documents": True}).json()[
        "results"
    ]
    assert [each["index"] for each in results] == [*(-scores).argsort()[:3]]
    for each in results:
        assert each["relevance_score"] == pytest.approx(scores[each["index"]], abs=1e-5)
        assert each["document"] == {"text": TEXTS[each["index"]]}
    long = {"query": "a cat", "documents": ["a cat " * 999], "truncate": False}
    assert server.http.post("/v1/rerank", json=long).status_code == 400
    assert server.http.post("/v1/rerank", json=long | {"max_tokens_per_doc": 4}).status_code == 200


def test_the_operator_sees_each_request_but_no_text_and_then_stops_the_server(server, folder):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            (x.name.removeprefix("fewbits_"), x.labels.get("status")): x.value
            for family in families
            for x in family.samples
            if x.labels.get("model") == str(folder) and x.labels.get("route", route) == route
        }

    route = "/v1/completions"
    before = samples()
    answer = server.http.post(route, json={"prompt": "secret", "user": "secret", "seed": 1}).json()
    server.http.get("/secret")
    server.http.post(route, json={"model": "secret", "prompt": "x"})
    usage, timings = answer["usage"], answer["timings"]
    assert (timings["prompt_n"], timings["predicted_n"]) == (6, usage["completion_tokens"])
    assert min(timings["queue_ms"], timings["prompt_per_second"]) > 0
    wait_until(lambda: ("requests_total", "200") in samples())
    added = {key: value - before.get(key, 0) for key, value in samples().items()}
    assert added["requests_total", "200"] == added["queue_seconds_count", None] == 1
    assert added["generated_tokens_total", None] == usage["completion_tokens"]

    endless = {"prompt": "x", "max_tokens": 500, "logit_bias": {"64": 100}, "stream": True}
    with server.http.stream("POST", route, json=endless) as stream:
        lines = stream.iter_lines()
        next(lines)
        server.process.send_signal(signal.SIGTERM)
        assert sum('"text": "a"' in line for line in lines) == 499
    log = server.process.communicate(timeout=60)[1]
    assert (server.process.returncode, "secret" in log, "Traceback" in log) == (0, False, False)
    assert re.search(
        rf"POST {route} 200 \S+s model=\S+taught prompt=6 cached=0 generated=\d+ queue=", log
    )
    assert ("GET other 404" in log, f"POST {route} 404" in log, "/metrics" in log) == (
        True,
        True,
        False,
    )
