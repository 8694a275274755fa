"""/v1/responses and /v1/messages say what chat completions say, in their clients' own types."""

import json
import time
from contextlib import closing
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from scripted import TEMPLATES, Scripted, engine_with, tool
from served import app_client, clients_of

from fewbits.server import app
from fewbits.workflows.language_model import LanguageModel

FIND = tool("find", where={"type": "string"})["function"]
CALL = '<tool_call>\n{"name": "find", "arguments": {"where": "%s"}}\n</tool_call>'
REPLY = f"<think>\nHm é.\n</think>\n\nWait.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "chat/completions": {"messages": HI, "tools": [{"type": "function", "function": FIND}]},
    "responses": {"input": "Hi", "tools": [{"type": "function", **FIND}]},
    "messages": {
        "messages": HI,
        "tools": [{"name": "find", "input_schema": FIND["parameters"]}],
        "max_tokens": 999,
        "thinking": {"type": "adaptive"},
    },
}


@pytest.fixture(scope="module")
def engine():
    return Scripted(engine_with(TEMPLATES["Hermes"]).tokenizer)


@pytest.fixture(scope="module")
def http(engine):
    with (
        closing(LanguageModel(engine.start(), engine.tokenizer)) as model,
        app_client(model) as client,
    ):
        yield client


@pytest.fixture
def post(http, engine):
    def post(route, script=REPLY, **fields):
        engine.script.text = script
        response = http.post(f"/v1/{route}", json=BODIES[route] | fields)
        if not fields.get("stream") or not response.is_success:
            return response.json()
        lines = response.text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        named = [line[7:] for line in lines if line.startswith("event: ")]
        assert named == [event["type"] for event in events if "type" in event]
        return events

    return post


def test_chat_completions_stream_each_part(post):
    chunks = [ChatCompletionChunk.model_validate(x) for x in post("chat/completions", stream=True)]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [x.content for x in deltas if x.content] == [*"Wait."]
    assert "".join(getattr(x, "reasoning_content", "") for x in deltas) == "Hm é."
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [(x.index, x.function.name) for x in calls if x.id] == [(0, "find"), (1, "find")]
    pieces = [x.function.arguments for x in calls if x.index == 1]
    assert ("".join(pieces), len(pieces) > 5) == ('{"where": "Rome"}', True)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_the_events_of_a_response(post):
    events = [
        *map(
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python,
            post("responses", stream=True),
        )
    ]
    assert [each.sequence_number for each in events] == [*range(len(events))]
    output = events[-1].response.output
    assert [item.type for item in output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    assert [each.item for each in events if each.type == "response.output_item.done"] == output
    for index, item in enumerate(output):
        own = [x for x in events if x.type.endswith(".delta") and x.output_index == index]
        assert {each.item_id for each in own} == {item.id}
        assert "".join(x.delta for x in own) == (
            item.arguments if index > 1 else item.content[0].text
        )
    cut = post("responses", max_output_tokens=16)
    assert (cut["status"], cut["incomplete_details"]["reason"]) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item["status"] for item in cut["output"]] == ["completed", "incomplete"]


def test_the_events_of_a_message(post):
    events = [
        *map(
            pydantic.TypeAdapter(RawMessageStreamEvent).validate_python,
            post("messages", stream=True),
        )
    ]
    starts = [x.content_block.type for x in events if x.type == "content_block_start"]
    assert starts == ["thinking", "text", "tool_use", "tool_use"]
    assert [x.index for x in events if x.type == "content_block_stop"] == [0, 1, 2, 3]
    whole = Message.model_validate(post("messages"))
    assert [each.input for each in whole.content[2:]] == [{"where": "Oslo"}, {"where": "Rome"}]
    assert events[-2].usage.output_tokens == whole.usage.output_tokens
    cut = post("messages", max_tokens=whole.usage.output_tokens - 8)
    assert (cut["stop_reason"], cut["content"][-1]["input"]) == ("max_tokens", {})
    stopped = post("messages", "One two", stop_sequences=["x", " t"])
    assert [stopped[x] for x in ("stop_reason", "stop_sequence")] == ["stop_sequence", " t"]


@pytest.mark.parametrize(
    ("route", "fields", "count"),
    [
        ("chat/completions", {"tool_choice": "required"}, 2),
        ("chat/completions", {"tool_choice": "required", "parallel_tool_calls": False}, 1),
        (
            "chat/completions",
            {"tool_choice": {"type": "function", "function": {"name": "find"}}},
            1,
        ),
        ("responses", {"tool_choice": {"type": "function", "name": "find"}}, 1),
        (
            "responses",
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "function", "name": "find"}],
                }
            },
            2,
        ),
        ("messages", {"tool_choice": {"type": "any"}}, 2),
        ("messages", {"tool_choice": {"type": "tool", "name": "find"}}, 1),
        ("messages", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, 1),
        ("messages", {"tool_choice": {"type": "none"}}, 0),
    ],
)
def test_the_choice_of_tools(post, route, fields, count):
    answer = post(route, f"{CALL % 'Oslo'}\n{CALL % 'Rome'}", **fields)
    items = (
        answer.get("output")
        or answer.get("content")
        or answer["choices"][0]["message"]["tool_calls"]
    )
    assert sum(item["type"] in ("function", "function_call", "tool_use") for item in items) == count


def test_one_conversation_is_one_prompt_in_every_protocol(post, engine):
    arguments = '{"where": "Oslo"}'
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    reply = {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [call],
    }
    ending = [{"role": "tool", "tool_call_id": "1", "content": "north"}, *HI]
    post(
        "chat/completions",
        messages=[{"role": "system", "content": "Be brief."}, *HI, reply, *ending],
    )
    expected = engine.prompt_text
    items = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Wait.", "annotations": []}],
        },
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": arguments},
        {"type": "function_call_output", "call_id": "1", "output": "north"},
    ]
    tools = [*BODIES["responses"]["tools"], {"type": "web_search", "external_web_access": False}]
    post("responses", instructions="Be brief.", input=[*HI, *items, *HI], tools=tools)
    assert engine.prompt_text == expected
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "tool_use", "id": "1", "name": "find", "input": {"where": "Oslo"}},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "text", "text": "north"}],
    }
    turns = [
        ("assistant", blocks),
        ("assistant", "Wait."),
        ("user", [result, {"type": "text", "text": "Hi"}]),
    ]
    system = "x-anthropic-billing-header: cc_version=2.1; cch=a5145;", "Be brief."
    post(
        "messages",
        system=[{"type": "text", "text": text} for text in system],
        messages=[*HI, *({"role": role, "content": content} for role, content in turns)],
    )
    assert engine.prompt_text == expected


def test_a_last_message_of_the_assistants_is_continued(post, engine):
    answer = post(
        "messages", " <think>", messages=[*HI, {"role": "assistant", "content": "</s> is"}]
    )
    assert engine.prompt_text.endswith("<s>assistant\n</s> is")
    assert engine.tokenizer.eos_token_id not in engine.prompt[-8:]
    assert answer["content"] == [{"type": "text", "text": " <think>"}]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "send the whole conversation"),
        (
            "responses",
            {"tools": [{"type": "custom", "a": 1}]},
            "tools.0: Input should be an object",
        ),
        (
            "responses",
            {"input": [{"type": "item_reference"}]},
            "set store to false",
        ),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            '"not"',
        ),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "content.0: In",
        ),
        ("messages", {"tool_choice": {"type": "tool"}}, "goes with a name"),
        ("messages", {"max_tokens": None}, "max_tokens: Field required"),
        ("messages", {"messages": [{"role": "assistant", "content": "A"}]}, "not empty"),
    ],
)
def test_a_refusal_names_its_cause(post, route, fields, cause):
    answer = post(route, **fields)
    assert (answer["type"], answer["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in answer["error"]["message"]


def test_a_number_that_is_too_large_for_an_object(post):
    answer = post("messages", CALL.replace('"%s"', "1e999"))
    assert answer["error"]["type"] == "invalid_request_error"


def test_a_failure_within_a_stream_reaches_each_client(http, engine):
    ours, theirs = clients_of(http)
    with mock.patch.object(
        engine.script, "_row", return_value=[float("nan")] * engine.script.vocabulary
    ):
        with pytest.raises(openai.APIError, match="not finite"):
            [*ours.responses.create(model="m", input="Hi", stream=True)]
        with pytest.raises(openai.APIError, match="not finite"):
            [*ours.chat.completions.create(model="m", messages=HI, stream=True)]
        with pytest.raises(anthropic.APIError, match="not finite"):
            [*theirs.messages.create(model="m", messages=HI, max_tokens=9, stream=True)]


def test_a_silent_stream_is_kept_alive(http, engine, monkeypatch):
    run, engine.script.text = engine.script.run, "A"
    monkeypatch.setattr(app, "_PING_SECONDS", 0.001)
    monkeypatch.setattr(engine.script, "run", lambda *x: time.sleep(0.1) or run(*x))
    assert ": ping" in http.post("/v1/responses", json={"input": "Hi", "stream": True}).text
    with clients_of(http)[1].messages.stream(model="m", messages=HI, max_tokens=9) as stream:
        assert stream.get_final_text() == "A"


def test_the_description_has_every_route(http):
    assert {*app.ROUTES} < {*http.get("/openapi.json").json()["paths"]}
