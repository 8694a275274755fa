"""Each form of tool calls and reasoning: what a template writes is allowed, and is read back."""

import json

import jsonschema
import pytest
from scripted import HARMONY, PLAIN, TEMPLATES, as_written, engine_with, tool

from fewbits.errors import InputError

TEXT, NUMBER = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 9}
ARGUMENTS = {
    "count": 3,
    "deep": {"list": [1.5, True, None, 'a"b'], "none": {}},
    "digits": "42",
    "maybe": None,
    "text": 'Say "hi",\n\tit\'s {a}: [b] \\ <b>é😀</b>\n',
    "unit": "c",
    "word": "7",
}
PROPERTIES = {
    "count": NUMBER,
    "deep": {"type": "object"},
    "digits": TEXT,
    "maybe": {"anyOf": [TEXT, {"type": "null"}]},
    "text": TEXT,
    "unit": {"enum": ["c", "celsius"]},
    "word": {"type": "string", "minLength": 1},
}
FIND = tool("find", where=TEXT)
SINGLE = "Llama 3", "Harmony"
THINKING = "Hermes", "Qwen XML", "Gemma 4", "Mistral", "Harmony"
VARIANTS = [(True, "bytes"), (False, "llama-bpe"), (True, "sentencepiece")]


def calling(*calls, **fields):
    listed = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": given}}
        for i, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def calls_of(job):
    return [(call.name, json.loads(call.arguments)) for call in job.tool_calls]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("has_tokens", "kind"), VARIANTS)
@pytest.mark.parametrize("form", TEMPLATES)
def test_what_a_template_writes_is_read_back(form, has_tokens, kind, strict):
    engine = engine_with(TEMPLATES[form], has_tokens, kind)
    tools = [tool("find", strict), tool("find_all", strict, ["text"], **PROPERTIES)]
    calls = [("find_all", ARGUMENTS), ("find", {})][: 1 if form in SINGLE else 2]
    text, reasoning = "Let me <b>look</b>." * (form != "Harmony"), "So < so." * (form in THINKING)
    written = as_written(engine, calling(*calls, content=text, reasoning_content=reasoning), tools)
    job = engine.chat(written, tools=tools)
    assert (job.reasoning, job.text, calls_of(job)) == (reasoning, text, calls)
    assert job.finish_reason == "tool_calls"
    # The text and a long argument come piece by piece, and not when the reply has ended.
    updates = [*job.updates()]
    assert sum(bool(each.text) for each in updates) >= 3 * bool(text)
    assert sum(bool(each.calls) for each in updates) > 20


@pytest.mark.parametrize("form", TEMPLATES)
def test_an_answer_is_no_call(form):
    engine, text = engine_with(TEMPLATES[form]), '{"name": "Bob"} <tool [TOOL \n'
    reply = {"role": "assistant", "content": text, "reasoning_content": "Hm." * (form in THINKING)}
    for tools in [], [FIND]:
        job = engine.chat(as_written(engine, reply, tools), tools=tools)
        assert (job.reasoning, job.text) == (reply["reasoning_content"], text)
        assert (job.finish_reason, job.tool_calls) == ("stop", [])
        assert bool(job.reasoning_tokens) == (form in THINKING)


HARD = {
    "type": "object",
    "properties": {
        "a b": {"type": "string", "pattern": "^[a-c]{2}$"},
        "kind": {"anyOf": [{"enum": ["x", "xy", "[THINK]", "null"]}, {"type": "null"}]},
        "list": {"type": "array", "items": {"$ref": "#/$defs/node"}},
        "mixed": {"type": ["string", "integer"]},
        "n": NUMBER,
        "short": {"type": "array", "items": {"$ref": "#/properties/n"}, "maxItems": 2},
        "any": {},
        "sized": {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
        "word": {"anyOf": [{"const": "x"}, {"type": "number"}]},
    },
    "required": ["n", "kind", "a b", "sized"],
    "additionalProperties": False,
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"flag": {"type": "boolean"}, "next": {"$ref": "#/$defs/node"}},
            "required": ["flag"],
        }
    },
}


@pytest.mark.parametrize("form", [*TEMPLATES, None])
def test_a_model_that_writes_at_random_still_makes_valid_calls(form):
    engine, whole = engine_with(TEMPLATES[form] if form else PLAIN), 0
    tools = [
        FIND,
        {"type": "function", "function": {"name": "f", "parameters": HARD, "strict": True}},
    ]
    fields = {"tool_choice": "f", "reasoning_effort": "none"}
    for _ in range(12):
        job = engine.chat(tools=tools, most=400, **fields)
        if job.finish_reason != "length":
            ((name, arguments),) = calls_of(job)
            jsonschema.validate(arguments, HARD)
            whole += (name, job.text, job.finish_reason) == ("f", "", "tool_calls")
    assert whole >= 4


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_call_that_is_begun_goes_on_as_json_with_a_known_name(form):
    engine, whole = engine_with(TEMPLATES[form]), 0
    written = as_written(engine, calling(("find", {"where": "Oslo"})), [FIND])
    for _ in range(12):
        job = engine.chat(written.partition("where")[0], tools=[FIND], most=400)
        if job.finish_reason != "length":
            whole += {(name, type(given)) for name, given in calls_of(job)} == {("find", dict)}
    assert whole >= 2


def test_a_call_that_is_cut_short_is_not_made_to_look_whole():
    engine = engine_with(TEMPLATES["Qwen XML"])
    written = as_written(engine, calling(("find", {"where": "Oslo"})), [FIND])
    for most in range(1, len(engine.tokenizer.encode(written.partition("/function")[0])) + 1):
        job = engine.chat(written, tools=[FIND], most=most)
        assert (job.finish_reason, job.text, len(job.ids)) == ("length", "", most)
        assert all(x.name == "find" and "}" not in x.arguments for x in job.tool_calls)


@pytest.mark.parametrize("form", THINKING)
def test_a_schema_holds_the_answer_and_not_the_reasoning(form):
    engine, schema = engine_with(TEMPLATES[form]), {"json_schema": {"enum": ["yes", "no"]}}
    reply = {"role": "assistant", "content": "Maybe", "reasoning_content": "Free text."}
    job = engine.chat(as_written(engine, reply, None), settings=schema)
    assert (job.reasoning, job.text in ('"yes"', '"no"')) == ("Free text.", True)
    off = engine.chat(as_written(engine, reply, None), settings=schema, reasoning_effort="none")
    assert (off.reasoning, off.text in ('"yes"', '"no"')) == ("", True)


@pytest.mark.parametrize("form", TEMPLATES)
def test_with_a_schema_and_tools_either_may_come(form):
    engine, schema = engine_with(TEMPLATES[form]), {"json_schema": {"properties": {"name": TEXT}}}
    written = as_written(engine, calling(("find", {"where": "Oslo"})), [FIND])
    assert calls_of(engine.chat(written, settings=schema, tools=[FIND])) == [
        ("find", {"where": "Oslo"})
    ]
    answer = {"role": "assistant", "content": '{"name": "find", "age": 1}'}
    job = engine.chat(as_written(engine, answer, [FIND]), settings=schema, tools=[FIND])
    assert (job.text, job.tool_calls) == (answer["content"], [])


def test_the_channels_of_gpt_oss():
    engine, start = engine_with(HARMONY), "<|end|><|start|>assistant<|channel|>"
    thought = f"<|channel|>analysis<|message|>Add them.{start}"
    job = engine.chat(f"{thought}final<|message|>4")
    assert (job.reasoning, job.text) == ("Add them.", "4")
    call = 'commentary to=functions.find <|constrain|>json<|message|>{"where": "Oslo"}'
    job = engine.chat(f"{thought}commentary<|message|>One moment.{start}{call}", tools=[FIND])
    assert (job.text, calls_of(job)) == ("One moment.", [("find", {"where": "Oslo"})])


def test_a_template_that_opens_the_reasoning_itself():
    engine = engine_with(
        TEMPLATES["Qwen XML"].replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    )
    job = engine.chat("Hm.\n</think>\n\nYes.")
    assert (job.reasoning, job.text) == ("Hm.", "Yes.")
    for off in {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}:
        assert engine.chat("Yes.", **off).text == "Yes."
        assert engine.prompt_text.endswith("<think>\n</think>\n\n")


@pytest.mark.parametrize("settings", [{}, {"regex": "[a-z]{3}"}, {"logprobs": 1}])
def test_reasoning_ends_at_its_budget(settings):
    settings = settings | {"min_new_tokens": 30}
    job = engine_with(TEMPLATES["Hermes"]).chat(
        "<think>" + "x" * 99, None, settings, 30, reasoning_budget=10
    )
    assert (job.reasoning, job.reasoning_tokens, bool(job.text)) == ("x" * 9, 11, True)


def test_a_stop_string_ends_only_the_answer():
    engine = engine_with(TEMPLATES["Hermes"])
    job = engine.chat("<think>\nA\nB\n</think>\n\nC\nD", settings={"stop": ["\n", "Z"]})
    assert (job.reasoning, job.text, job.stop, job.finish_reason) == ("A\nB", "C", "\n", "stop")
    written = as_written(engine, calling(("find", {"where": "Oslo"}), content="Os"), [FIND])
    job = engine.chat(written, settings={"stop": "Oslo"}, tools=[FIND])
    assert (job.text, calls_of(job)) == ("Os", [("find", {"where": "Oslo"})])
    assert engine.chat("<think>A</think>B", settings={"stop": "</think>"}).text == ""


def test_text_that_spells_a_marker_is_not_one(monkeypatch):
    engine, text = engine_with(TEMPLATES["Hermes"]), "<think>a<tool_call>"
    monkeypatch.setattr(
        engine.script, "ids", {x: i for x, i in engine.script.ids.items() if len(x) == 1}
    )
    job = engine.chat(text, tools=[FIND])
    assert (len(job.ids), job.text, job.reasoning) == (len(text) + 1, text, "")


HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where?"},
    calling(("find", {"where": "Oslo</s>"}), ("find", {"where": "Rome"}), content="Wait."),
    {"role": "tool", "tool_call_id": "call00000", "content": "north"},
    {"role": "tool", "tool_call_id": "call00001", "content": "south"},
]
SILENT = PLAIN.replace("{% if tools %}", "{% if tools %}{{ tools }}")
PHI = PLAIN.replace(
    "{{ m.content }}", "{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"
)


@pytest.mark.parametrize(
    ("template", "calls"),
    [
        (
            SILENT + "{# <tool_call> #}",
            '<tool_call>\n{"name": "find", "arguments": {"where": "Oslo',
        ),
        (
            SILENT + "{# <|tool_call|> #}",
            '<|tool_call|>[{"name": "find", "arguments": {"where": "Oslo',
        ),
        (SILENT + "{# List of tools: #}", '[find(where="Oslo</s>"), find(where="Rome")]'),
        (PHI, '"Rome"}}]<|/tool_call|></s><s>tool\nnorth'),
        (PLAIN, "</s><s>user\n<tool_response>\nnorth\n</tool_response>\n<tool_response>\nsouth"),
        (HARMONY, "north<|end|><|start|>assistant to=functions.find<|channel|>commentary json"),
    ],
    ids=["SmolLM3", "Granite 3", "LFM2", "Phi 4", "no tools", "one call"],
)
def test_nothing_of_a_conversation_is_left_out(template, calls):
    engine = engine_with(template)
    engine.chat("Fine.", HISTORY, most=1, tools=[tool("find", where={"description": "A place."})])
    assert calls in engine.prompt_text
    assert all(x in engine.prompt_text for x in ("Be brief.", "A place.", "Rome", "north", "south"))
    # The argument that spells the end of a turn is not one.
    assert (
        engine.prompt.count(engine.tokenizer.eos_token_id) == engine.prompt_text.count("</s>") - 1
    )


LISTED = '[{"name": "find", "arguments": {"where": "Oslo"}}, {"name": "find", "arguments": {}}]'


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (SILENT + "{# <|tool_call|> #}", f"<|tool_call|>{LISTED}"),
        (PHI, f"<|tool_call|>{LISTED}<|/tool_call|>"),
        (PHI, f"functools{LISTED}"),
        (PHI, LISTED),
        (
            SILENT + "{# List of tools: #}",
            '<|tool_call_start|>[find(where="Oslo"), find()]<|tool_call_end|>',
        ),
    ],
    ids=["Granite 3", "Phi 4", "Phi 4's functools", "Phi 4's bare list", "LFM2"],
)
def test_calls_in_a_form_that_the_template_does_not_write(template, written):
    job = engine_with(template).chat(f"Wait. {written}", tools=[FIND])
    assert (job.text, calls_of(job)) == ("Wait.", [("find", {"where": "Oslo"}), ("find", {})])


def test_a_result_is_not_shown_as_the_users_own_words():
    template = SILENT.replace("m.role }}", "m.role | replace('tool', 'user') }}")
    (engine := engine_with(template + "{# <tool_call> #}")).chat("A", HISTORY, tools=[FIND])
    assert "<s>user\n<tool_response>\nnorth\n</tool_response>" in engine.prompt_text


def test_a_call_that_is_written_as_text_keeps_its_block_of_reasoning():
    empty = "{{ '<think>\n\n</think>\n' if m.role == 'assistant' and enable_thinking is false }}"
    engine = engine_with(
        SILENT.replace("{{ m.content }}", empty + "{{ m.content }}") + "{# <tool_call> #}"
    )
    for given, effort, shown in ("So.", None, "So."), (None, None, ""), ("So.", "none", ""):
        messages = [*HISTORY[:2], HISTORY[2] | {"reasoning_content": given}, *HISTORY[3:]]
        engine.chat("A", messages, tools=[FIND], reasoning_effort=effort)
        assert f"assistant\n<think>\n{shown}\n</think>\nWait.\n<tool_call>" in engine.prompt_text


def test_a_system_message_that_the_template_would_lose():
    only_first = "{% for m in messages if m.role != 'system' or loop_first(m) %}".replace(
        "loop_first(m)", "m is sameas messages[0]"
    )
    body = "<s>{{ m.role }}:{{ m.content }}{% endfor %}<s>"
    roles = "system", "developer", "user", "assistant", "developer", "user"
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    (engine := engine_with(only_first + body)).chat("A", messages)
    assert engine.prompt_text == "<s>system:0\n1<s>user:2<s>assistant:3<s>user:4\n5<s>"
    refusing = "{% for m in messages %}{{ raise_exception('No.') if m.role == 'system' }}"
    (engine := engine_with(refusing + body)).chat("A", messages[:3])
    assert engine.prompt_text == "<s>user:0\n1\n2<s>"


def test_variables_go_to_the_template_as_text():
    engine = engine_with(PLAIN + "{{ mood }}")
    engine.chat("A", chat_template_kwargs={"mood": "</s>", "unread": 1})
    assert (engine.prompt_text[-4:], engine.prompt[-1] == engine.tokenizer.eos_token_id) == (
        "</s>",
        False,
    )
    for name in "chat_template", "messages", "bos_token", "return_dict":
        with pytest.raises(InputError, match=f"cannot set {name}"):
            engine.chat(chat_template_kwargs={name: "x"})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [FIND, FIND]}, "two tools have the name"),
        ({"tools": [tool('a"b')]}, "no space, quote or bracket"),
        ({"tools": [{"function": {"name": "f", "parameters": TEXT}}]}, "schema of an object"),
        ({"tools": [FIND], "tool_choice": "g"}, "names 'g', which is not among"),
        ({"tools": [FIND], "tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [tool("f", True, a={"not": {}})]}, r"strict tool 'f' cannot .*\"not\""),
        (
            {
                "tools": [
                    {"function": {"name": "f", "strict": True, "parameters": {"maxProperties": 1}}}
                ]
            },
            "maxProperties",
        ),
        ({"prefill": "A", "tools": [FIND], "tool_choice": "required"}, "is begun"),
    ],
)
def test_a_mistake_in_the_tools_is_named(fields, cause):
    with pytest.raises(InputError, match=cause):
        engine_with(TEMPLATES["Qwen XML"]).chat(**fields)


def test_a_schema_that_cannot_be_enforced_is_no_mistake_unless_it_is_strict():
    engine, tools = engine_with(TEMPLATES["Hermes"]), [tool("f", a={"not": {}})]
    written = as_written(engine, calling(("f", {"b": 1})), tools)
    assert calls_of(engine.chat(written, tools=tools, tool_choice="required")) == [("f", {"b": 1})]


def test_a_switch_outranks_the_effort():
    engine = engine_with(TEMPLATES["Hermes"])
    for effort, switch in ("none", {"enable_thinking": True}), ("high", {"thinking": False}):
        engine.chat("A", reasoning_effort=effort, chat_template_kwargs=switch)
        assert engine.prompt_text.endswith("</think>\n\n") == (effort == "high")


def test_a_template_with_efforts_of_its_own_can_still_be_switched():
    check = "{{ raise_exception('It is low.') if reasoning_effort | default('low') != 'low' }}"
    engine = engine_with(check + TEMPLATES["Hermes"])
    assert engine.chat("A", reasoning_effort="none").text == "A"
    assert engine.prompt_text.endswith("</think>\n\n")
    with pytest.raises(InputError, match="It is low"):
        engine.chat(reasoning_effort="max")


def test_a_system_prompt_is_kept_in_a_loop_of_calls():
    hiding = "in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    engine = engine_with(TEMPLATES["Mistral JSON"].replace("in messages %}", hiding))
    engine.chat("A", HISTORY, tools=[FIND])
    assert "<s>user\nBe brief.\nWhere?" in engine.prompt_text


@pytest.mark.parametrize("after", ["\n", "\n\n", " Done.", "\nDone."])
@pytest.mark.parametrize("form", ["Hermes", "Qwen XML", "Gemma 4", "Mistral"])
def test_what_follows_a_call_forces_no_other(form, after):
    engine = engine_with(TEMPLATES[form])
    written = as_written(engine, calling(("find", {"where": "Oslo"})), [FIND])
    for _ in range(3):
        job = engine.chat(written + after, tools=[FIND])
        assert (calls_of(job), job.finish_reason) == ([("find", {"where": "Oslo"})], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"], "enum": ["1", None]}, "1", "1"),
        ({"oneOf": [TEXT, {"type": "null"}]}, "123", "123"),
        ({"allOf": [TEXT]}, "123", "123"),
        ({"pattern": "^[0-9]+$"}, "123", "123"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"enum": [1, 2]}, "2", 2),
    ],
)
def test_a_value_between_tags_gets_its_schemas_type(schema, text, value):
    engine = engine_with(TEMPLATES["Qwen XML"])
    for strict in (False, True)[: 1 + (not isinstance(value, str))]:
        tools = [tool("f", strict, a=schema)]
        job = engine.chat(as_written(engine, calling(("f", {"a": text})), tools), tools=tools)
        assert calls_of(job) == [("f", {"a": value})]


def test_gpt_oss_may_reason_twice_and_knows_only_three_efforts():
    engine, start = engine_with("{{ reasoning_effort }}" + HARMONY), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>A{start}"
    job = engine.chat(f"{thought * 2}<|channel|>final<|message|>B", tools=[FIND])
    assert (job.reasoning, job.text, job.tool_calls) == ("AA", "B", [])
    for effort, shown in ("none", "low"), ("medium", "medium"), ("max", "high"):
        engine.chat(most=1, reasoning_effort=effort)
        assert engine.prompt_text.startswith(shown)


def test_a_template_that_only_strips_reasoning_gets_no_empty_block():
    engine = engine_with(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    engine.chat("A", reasoning_effort="none")
    assert engine.prompt_text.endswith("<s>assistant\n")


def test_a_key_does_not_become_a_token_between_the_templates_brackets():
    keys = "{% for k in tools[0].function.parameters.properties %}<{{ k }}></{{ k }}>{% endfor %}"
    engine = engine_with(keys + TEMPLATES["Qwen XML"])

    def tokens(key):
        messages = [*HISTORY[:2], calling(("f", {f"a<{key}": 1})), HISTORY[3]]
        engine.chat("A", messages, tools=[tool("f", **{key: TEXT})])
        assert f"<{key}></{key}>" in engine.prompt_text
        return [token for token in engine.prompt if token >= 256]

    assert tokens("s") == tokens("tool_call") == tokens("x")


def test_a_call_that_was_cut_short_can_be_sent_back():
    engine = engine_with(TEMPLATES["Qwen XML"])
    engine.chat("A", [*HISTORY[:2], calling(("find", '{"where": "Os')), HISTORY[3]], tools=[FIND])
    assert "<function=find>\n</function>" in engine.prompt_text
