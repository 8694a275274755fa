import pytest
from scripted import PLAIN, Scripted, tool
from tiny import byte_tokenizer

CALL = '<call>{"name": "f", "arguments": {"a": "é"}}</call>'


@pytest.fixture(scope="module")
def engine():
    """Only its tokenizer knows this model's forms, as data for transformers' `ResponseParser`."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<call>", "<mull>"], special_tokens=True)
    tokenizer.chat_template = "{{ tools }}" + PLAIN
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "</s>", "content": "text"}}
    fields["reasoning_content"] = {"open": "<mull>", "close": "</mull>", "content": "text"}
    tokenizer.response_template = {"start_anchor": "<s>assistant\n", "fields": fields}
    return Scripted(tokenizer)


def test_chat_parsing_response_parser_streams_a_reply(engine):
    job = engine.chat(f"<mull>Hm.</mull>Look.{CALL}{CALL}", tools=[tool("f")])
    assert (job.reasoning, job.text, job.finish_reason) == ("Hm.", "Look.", "tool_calls")
    assert [(call.name, call.arguments) for call in job.tool_calls] == [("f", '{"a": "é"}')] * 2
    assert [*job] == [*"Look."]
    assert len(engine.chat(CALL * 2, tools=[tool("f")], parallel_tool_calls=False).tool_calls) == 1
    job = engine.chat("<mull>Hm.</mull>Yes. No.", settings={"stop": " N"})
    assert (job.reasoning, job.text) == ("Hm.", "Yes.")


def test_a_malformed_call_stays_text(engine):
    job = engine.chat("A<call>{</call>B", tools=[tool("f")])
    assert (job.text, job.tool_calls) == ("A<call>{</call>B", [])


def test_a_required_call_is_made_in_a_known_form(engine):
    job = engine.chat(tools=[tool("f")], tool_choice="required", parallel_tool_calls=False)
    assert [(call.name, call.arguments) for call in job.tool_calls] == [("f", "{}")]
    assert "<tool_call>" in engine.prompt_text
