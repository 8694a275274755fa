"""Each field of a request is honoured, ignored because it changes nothing, or refused by name."""

import json
import tracemalloc
from functools import partial
from typing import get_type_hints
from unittest import mock

import openai
import pytest
from anthropic.types import MessageCountTokensParams, message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from pydantic import ValidationError
from served import app_client, language_model
from tiny import byte_tokenizer, tiny_model

import fewbits as fb
from fewbits.server.chat_completions import Chat
from fewbits.server.completions import Completion
from fewbits.server.embeddings import Embeddings
from fewbits.server.messages import Counting, Messages
from fewbits.server.responses import Responses

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
CONTEXT = 256
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
STRICT = {"type": "function", "function": {"name": "f", "strict": True}}
NESTED = {"id": "1", "function": {"name": "f", "arguments": "[" * 100_001}}
TWO_CALLS = "".join(f'<call>{{"name": "{name}", "arguments": {{}}}}</call>' for name in "fg")
CALLING = {"tools": [TOOL], "logit_bias": {"258": 100}, "max_tokens": 1}
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}|"
    "{% endfor %}{{ reasoning_effort }}{% if enable_thinking is false %}!{% endif %}<s>"
)


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([TWO_CALLS])
    tokenizer.chat_template = TEMPLATE
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "</s>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<s>", "fields": fields}
    return tokenizer


@pytest.fixture(scope="module")
def service(tokenizer):
    model = tiny_model(vocab_size=259, num_hidden_layers=1, max_position_embeddings=CONTEXT)
    with language_model(fb.quantize_model(model), tokenizer, CONTEXT) as service:
        yield service


@pytest.fixture(scope="module")
def http(service):
    with app_client(service) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    return openai.OpenAI(
        base_url="http://localhost/v1", api_key="-", max_retries=0, http_client=http
    )


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model="m", messages=HELLO, max_tokens=4, seed=1)


@pytest.fixture
def prompt_of(chat, service, tokenizer):
    def prompt_of(**fields):
        with mock.patch.object(service.engine, "submit", wraps=service.engine.submit) as spy:
            chat(**fields)
        return tokenizer.decode(spy.call_args.args[0][0][0].ids)

    return prompt_of


HARMLESS = {
    "metadata": {"run": "7"},
    "store": True,
    "service_tier": "flex",
    "prediction": {"type": "content", "content": "Hi"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "s",
    "user": "u",
    "parallel_tool_calls": False,
    "modalities": ["text"],
    "verbosity": "medium",
    "function_call": "none",
    "response_format": {"type": "text"},
    "top_logprobs": 0,
    "tools": [STRICT],
    "tool_choice": "none",
}
UNSUPPORTED = {
    "audio": {"voice": "ash", "format": "wav"},
    "functions": [{"name": "f"}],
    "moderation": {"model": "x"},
    "web_search_options": {},
}


@pytest.mark.parametrize(
    ("theirs", "ours", "refused"),
    [
        (chat_params.CompletionCreateParamsStreaming, Chat, UNSUPPORTED),
        (completion_create_params.CompletionCreateParamsStreaming, Completion, ()),
        (embedding_create_params.EmbeddingCreateParams, Embeddings, ()),
        (
            response_create_params.ResponseCreateParamsStreaming,
            Responses,
            [
                "access_programs",
                "background_options",
                "context_management",
                "conversation",
                "image",
                "moderation",
                "prompt",
                "storage_routing",
            ],
        ),
        (
            message_create_params.MessageCreateParamsStreaming,
            Messages,
            ["container", "diagnostics", "user_profile_id", "workspace_id"],
        ),
        (MessageCountTokensParams, Counting, ["user_profile_id", "workspace_id"]),
    ],
)
def test_every_field_of_the_real_clients_is_classified(theirs, ours, refused):
    assert get_type_hints(theirs).keys() - {*ours.model_fields, *ours.ignored} == {*refused}


def test_fields_that_ask_for_nothing_change_nothing(chat, client):
    assert chat(**HARMLESS).choices == chat().choices
    chunks = [*chat(stream=True, stream_options={"include_obfuscation": False})]
    assert chunks[-1].choices[0].finish_reason == "length"
    complete = partial(client.completions.create, model="m", prompt="x", n=2, seed=1)
    assert complete(best_of=2, suffix="", user="u").choices == complete().choices


def test_max_tokens_beyond_the_context_ends_by_length(chat, client):
    endless = {"max_tokens": 4096, "logit_bias": {"64": 100}}
    for answer in chat(**endless), client.completions.create(model="m", prompt="x", **endless):
        assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", CONTEXT)


def test_parallel_tool_calls_can_be_turned_off(chat):
    def names(message):
        return [call.function.name for call in message.tool_calls]

    assert names(chat(**CALLING).choices[0].message) == ["f", "g"]
    single = partial(chat, parallel_tool_calls=False, **CALLING)
    assert names(single().choices[0].message) == names(next(single(stream=True)).choices[0].delta)
    assert names(single().choices[0].message) == ["f"]


def test_messages_can_be_sent_back_as_clients_hold_them(client, chat, prompt_of):
    with client.chat.completions.stream(model="m", messages=HELLO, **CALLING) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    whole = chat(**CALLING).choices[0].message
    for message in whole, whole.model_dump(), streamed, streamed.model_dump():
        assert prompt_of(messages=[*HELLO, message], tools=[TOOL]) == "fHello||<s>"
    cached = {"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}
    for fields, text in [
        ({"content": "A", "reasoning_content": "R", "annotations": [{"type": "x"}]}, "(R)A"),
        ({"content": None, "reasoning": "R", "tool_calls": []}, "(R)"),
        ({"content": None, "refusal": "No"}, "No"),
        ({"content": [cached, {"type": "refusal", "refusal": "No"}]}, "A\nNo"),
    ]:
        assert prompt_of(messages=[*HELLO, {"role": "assistant"} | fields]) == f"Hello|{text}|<s>"


def test_reasoning_effort_goes_to_the_template(prompt_of):
    assert prompt_of(reasoning_effort="high") == "Hello|high<s>"
    assert prompt_of(reasoning_effort="none") == "Hello|none!<s>"
    assert (
        prompt_of(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        == "Hello|none!<s>"
    )


def test_a_client_cannot_tell_what_another_has_sent(client):
    def cached(client, **fields):
        answer = client.completions.create(model="m", prompt="secret " * 20, max_tokens=1, **fields)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(client, user="a") > 0 for _ in range(2)] == [False, True]
    assert cached(client, user="b") == cached(client.with_options(api_key="b"), user="a") == 0


@pytest.mark.parametrize("setting", ["top_p", "temperature"])
def test_a_tiny_setting_is_greedy(chat, setting):
    assert chat(**{setting: 1e-46}).choices == chat(temperature=0).choices


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({name: value}, f"{name} is refused") for name, value in UNSUPPORTED.items()),
        ({"tools": [TOOL, STRICT]}, "two tools have the name 'f'"),
        (formatted({"items": {"uniqueItems": True}}), 'Unimplemented keys: ["uniqueItems"]'),
        (formatted({"anyOf": [{}] * 10_000}), "over 10,000 objects"),
        ({"response_format": {"type": "json_schema"}}, "goes with a json_schema"),
        ({"regex": "a" * 100_001}, "over 100,000 characters"),
        ({"grammar": 'root ::= "a"\n' * 1001}, "over 1,000 rules"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        (saying([{"type": "image_url", "image_url": {"url": "x"}}]), "has no vision tower"),
        (saying([{"type": "image_url", "image_url": {"url": "x"}}] * 101), "send 100 at most"),
        (saying([{"type": "file"}]), "content.0: Input should be an object of type text or"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.custom is refused"),
        ({"tool_choice": TOOL}, "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice is refused: fewbits supports only 'auto', 'none' or"),
        ({"modalities": ["text", "audio"]}, "modalities.1 is refused"),
        ({"verbosity": "low"}, "verbosity is refused"),
        ({"prompt": "x", "suffix": "y"}, "suffix is refused"),
        ({"prompt": "x", "best_of": 2}, "best_of is refused"),
        ({"stop": ["x"] * 65}, "stop: List should have at most 64 items, not 65"),
        ({"stop": "x" * 1001}, "stop: String should have at most 1000 characters"),
        ({"stop": 3}, "stop: Input should be a string or a list of strings"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the: Each key should be a token id"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5: Input should be less than or equal to 100"),
        ({"messages": ["Hi"]}, "messages.0: Input should be an object"),
        (saying(3), "messages.0.content: Input should be a string or a list of parts"),
        (saying([{"type": "text"}]), "messages.0.content.0.text: Field required"),
        ({"prompt": [1, -1]}, "prompt.1: Input should be greater than or equal to 0"),
        ({"prompt": ["a", 1]}, "prompt.1: Input should be a valid string"),
        ({"prompt": [[1], [2, 0.5]]}, "prompt.1.1: Input should be a valid integer"),
        ({"prompt": [None]}, "prompt: Input should be a string or a list of token ids"),
        ({"prompt": ["x"] * 2049}, "prompt: List should have at most 2048 items"),
        ({"messages": HELLO * 10_001}, "messages: List should have at most 10000 items"),
        ({"metadata": [[]] * 100_000}, "arrays and objects; send 100,000 at most"),
        ({"metadata": json.loads("[" * 300 + "]" * 300)}, "nested more than 200 levels"),
        ({"messages": [{"role": "assistant", "tool_calls": [NESTED]}]}, "open 100,001 brackets"),
        ({"x" * 100_000: 1}, "x" * 200 + " is refused"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(http, fields, cause):
    is_plain = "prompt" in fields
    path = "/v1/completions" if is_plain else "/v1/chat/completions"
    response = http.post(path, json=fields if is_plain else {"messages": HELLO} | fields)
    assert (response.status_code, len(response.text) < 1000) == (400, True)
    assert cause in response.json()["error"]["message"]


def test_brackets_in_strings_are_not_counted(chat):
    assert chat(metadata={"a": "\\", "b": '"[{' * 100_000}).choices == chat().choices


def test_validation_does_not_collect_an_error_for_each_item():
    nulls, keys = [None] * 50_000, {f"k{index}": "x" for index in range(50_000)}
    calls = {"role": "assistant", "tool_calls": nulls}
    chats = [{name: nulls} for name in ("messages", "stop", "tools", "modalities")]
    chats += [keys, {"logit_bias": keys}, {"stream_options": keys}, {"tools": [{"function": keys}]}]
    chats += [saying(nulls), saying([keys]), {"messages": [calls]}, {"messages": [keys] * 100}]
    cases = [(Chat, {"messages": HELLO} | fields) for fields in chats]
    for inputs in nulls, [1, *nulls], ["a", *nulls], [[1], *nulls], [nulls]:
        cases += [(Completion, {"prompt": inputs}), (Embeddings, {"input": inputs})]
    for blocks in nulls, [keys], [{"type": "tool_result", "content": nulls}]:
        cases += [(Messages, {"messages": [{"role": "user", "content": blocks}]})]
        cases += [(Responses, {"input": blocks}), (Responses, {"input": [{"content": blocks}]})]
    for schema, fields in cases:
        with pytest.raises(ValidationError) as raised:
            schema.model_validate(fields)
        assert raised.value.error_count() < 50


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt_is_refused_without_being_tokenized(http, is_chat):
    text = "word " * 700_000
    path, fields = ("chat/", saying(text)) if is_chat else ("", {"prompt": text})
    tracemalloc.start()
    try:
        response = http.post(f"/v1/{path}completions", json=fields | {"n": 8})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert "--context" in response.json()["error"]["message"]
    assert peak < 15 * len(text)  # Its lists of ids and masks alone would take more.
