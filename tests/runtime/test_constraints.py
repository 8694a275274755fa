"""Schemas, regular expressions and grammars, against the JSON Schema Test Suite and jsonschema."""

import json
import re

import jsonschema
import pytest
from passes import Loop
from scripted import PLAIN, Scripted, engine_with
from tiny import byte_tokenizer, tiny_model

import fewbits as fb
from fewbits.errors import InputError
from fewbits.runtime.requests import Settings

KEYWORDS = [
    "additionalProperties",
    "anyOf",
    "const",
    "enum",
    "items",
    "maxItems",
    "maxLength",
    "maximum",
    "minItems",
    "minLength",
    "minimum",
    "pattern",
    "prefixItems",
    "properties",
    "ref",
    "required",
    "type",
]
PERSON = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 9},
        "is_married": {"type": "boolean"},
    },
    "required": ["full_name", "is_married"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engine():
    return engine_with(PLAIN)


@pytest.mark.parametrize("keyword", KEYWORDS)
def test_no_invalid_instance_can_be_produced(engine, test_data, keyword):
    """The model tries to write each of the suite's instances, and then writes at random."""
    valid = reached = 0
    for group in json.loads((test_data / "json-schema" / f"{keyword}.json").read_bytes()):
        schema = group["schema"]
        try:
            engine.complete(most=0, json_schema=schema)
        except InputError as error:
            # It names one of the schema's own keywords, unless no instance is valid.
            names = re.findall(r"[$\w]+", str(error).partition("enforced:")[2])
            assert "Unsatisfiable" in names or any(f'"{x}"' in json.dumps(schema) for x in names)
            continue
        cases = [(json.dumps(x["data"], ensure_ascii=False), x["valid"]) for x in group["tests"]]
        for text, is_valid in [*cases, *[("", False)] * 3]:
            job = engine.complete(text, len(text.encode()) + 40, json_schema=schema)
            is_whole = job.finish_reason == "stop"
            assert is_valid or not (is_whole and job.text == text)
            if is_whole and "\\p{" not in json.dumps(schema):  # Python's patterns lack that.
                jsonschema.Draft202012Validator(schema).validate(json.loads(job.text))
            valid, reached = valid + is_valid, reached + (is_whole and job.text == text)
    assert reached >= 0.6 * valid > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"items": {"uniqueItems": True}}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "string"}, {"minLength": 2}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"pattern": "(?=a)"}}, "(in pattern)"),
        ({"json_schema": {"$ref": "#/$defs/none"}}, "(in $ref)"),
        ({"json_schema": {"minProperties": 2}}, "minProperties"),
        ({"json_schema": {"const": 2**64 + 1}}, "const holds an integer"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": {"const": {1, 2}}}, "is not JSON"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "root = 1"}, "no Lark rule named start"),
        ({"regex": "a", "grammar": 'start: "a"'}, "only one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, settings, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as raised:
        engine.submit([([1], Settings(**settings))])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("kind", ["bytes", "qwen2", "sentencepiece"])
def test_the_text_is_exactly_what_the_grammar_saw(kind):
    engine, pattern = engine_with(PLAIN, kind=kind), r" (the|é😀|中) \. \d{3}"
    gbnf = '\ufeffroot ::= " " ("the" | "é😀" | "中") " . " [0-9]{3}\r\n'
    lark = 'start: " " WORD " . " /[0-9]{3}/\nWORD: "the" | "é😀" | "中"'
    for settings in {"regex": pattern}, {"grammar": gbnf}, {"grammar": lark}:
        for _ in range(4):
            for job in engine.complete(**settings), engine.chat(settings=settings):
                assert (job.finish_reason, bool(re.fullmatch(pattern, job.text, re.ASCII))) == (
                    "stop",
                    True,
                )


@pytest.mark.parametrize("logprobs", [None, 2])
def test_forced_tokens_cost_no_passes(engine, logprobs):
    text = '{"full_name": "Al", "is_married": false}'
    job = engine.complete(text, json_schema=PERSON, logprobs=logprobs)
    # The model chooses A, l, the quote and f. Scores for the last tokens need one more pass.
    assert (job.text, engine.script.passes) == (text, 4 + bool(logprobs))
    assert [score.token for score in job.scores] == job.ids * bool(logprobs)
    for most in range(1, len(text)):
        job = engine.complete(text, most, json_schema=PERSON, logprobs=logprobs)
        assert (job.text, job.finish_reason) == (text[:most], "length")


def test_a_wholly_forced_reply_needs_no_pass(engine):
    assert (engine.complete(regex="abc").text, engine.script.passes) == ("abc", 0)


def test_settings_that_leave_no_token_are_an_error(engine):
    biases = dict.fromkeys(engine.tokenizer.encode("ab"), -float("inf"))
    with pytest.raises(InputError, match="allows no token"):
        engine.complete(regex="[ab]", logit_bias=biases)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "lfm2"])
def test_a_batch_and_a_draft_change_no_reply(kind):
    more = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
    model = fb.quantize_model(tiny_model(kind, max_position_embeddings=256, **more))
    cases = [
        {"json_schema": PERSON, "temperature": 1, "seed": 1, "repetition_penalty": 1.3},
        {"regex": "(ab[cd]{2}ef[gh]+;){6}"},
        {"regex": "(ab[cd]{2}ef[gh]+;){6}", "logprobs": 1},
        {},
    ]
    requests = [("abccefg;" * 3, Settings(60, **each)) for each in cases]

    def replies(draft, together):
        engine = Loop(model, draft).engine
        jobs = []
        for request in requests:
            jobs += engine.submit([request])
            while not (together and len(jobs) < len(requests)) and not all(
                x.has_ended for x in jobs
            ):
                engine.step()
        return [job.result() for job in jobs]

    alone = replies(None, False)
    jsonschema.validate(json.loads(alone[0].text), PERSON)
    assert alone[1].ids == alone[2].ids
    for draft in "lookup", model:
        assert [job.ids for job in replies(draft, True)] == [job.ids for job in alone]


def test_forced_tokens_have_the_models_own_scores():
    model, tokenizer = tiny_model(), byte_tokenizer()
    with fb.Engine(model, tokenizer) as engine:
        job = engine.submit(
            "Hi", 40, regex="abc[de]fgh[ij]kl", logprobs=0, scores_prompt=True
        ).result()
    ids = [*job.prompt, *job.ids]
    expected = (
        model(fb.cast([ids], "int64")).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    )
    found = [each.logprob for each in (*job.prompt_scores, *job.scores)]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_escape_cannot_repeat_a_key(engine):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    job = engine.complete(r'{"a": 1, "\u0061": "x"}', json_schema=schema)
    assert job.text.startswith('{"a": 1, "\\')
    assert r"\u" not in job.text[:12]
    assert engine.complete(r'"\u00e9"', json_schema={"type": "string"}).text == r'"\u00e9"'


def test_a_string_ends_where_the_model_ends_it_whatever_its_spacing():
    (tokenizer := byte_tokenizer()).add_tokens(['","', "ab"])
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 2}
    # The model wants its compact token most, but likes a letter more than a lone quote.
    biases = {tokenizer.convert_tokens_to_ids("z"): 130}
    job = Scripted(tokenizer).complete('["ab","', 8, json_schema=schema, logit_bias=biases)
    assert job.text.startswith('["ab", "')
