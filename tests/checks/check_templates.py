"""The forms of calls and reasoning, against the real chat templates that llama.cpp collects."""

import json
import os
from pathlib import Path

import pytest
from scripted import Scripted, engine_with, tool

from fewbits.checkpoints.tokenizers import load_tokenizer

MODELS = Path(os.environ["FEWBITS_LLAMA_CPP"], "models")
FORMS = {
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen-QwQ-32B": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "ibm-granite-granite-4.1": "Hermes",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5-4B": "Qwen XML",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen XML",
    "LFM3": "Qwen XML",
    "Reka-Edge": "Hermes",
    "GLM-4.6": "GLM 4.5",
    "GLM-4.7-Flash": "GLM 4.7",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama 3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "google-gemma-4-31B-it": "Gemma 4",
    "openai-gpt-oss-120b": "Harmony",
    "LFM2.5-8B-A1B": "LFM2",
}
# These write no calls, or write each call's id, which the grammar leaves out.
OTHERS = {
    "ibm-granite-granite-3.3-2B-Instruct": "Granite 3",
    "LFM2-8B-A1B": "LFM2",
    "LFM2.5-Instruct": "LFM2",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral JSON",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
}
VOCABULARIES = {"google-gemma-4-31B-it": "gemma-4", "Qwen3.5-4B": "qwen35"}
VOCABULARIES["meta-llama-Llama-3.1-8B-Instruct"] = "llama-bpe"
# These are for speech or translation, and take no ordinary conversation.
UNUSUAL = "-tts", "-ASR", "translategemma"
# These fail without a variable or a field of their own, or are only half of a model's template.
UNUSUAL += "firefunction", "K2-Horizon", "command-r-plus-tool_use"
ARGUMENTS = {"count": 2, "deep": {"list": [True, "s"]}, "where": 'Os"lo <b>é</b>\nNorway'}
TYPES = {"count": "integer", "deep": "object", "where": "string"}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}


def source(name):
    return (MODELS / "templates" / f"{name}.jinja").read_text()


def tools(strict):
    types = {name: {"type": kind, "description": "A field."} for name, kind in TYPES.items()}
    (found := tool("find", strict, ["where"], **types))["function"]["description"] = "Finds."
    return [found]


@pytest.mark.parametrize(("name", "form"), (FORMS | OTHERS).items())
def test_the_form_is_found(name, form):
    assert engine_with(source(name)).format._dialect.calls.name == form


def require_read_back(engine):
    """The model writes a reply with a call just as its template shows one."""
    reply = {"role": "assistant", "content": "", "reasoning_content": "So.", "tool_calls": [CALL]}
    for strict in False, True:
        options = {"tools": tools(strict), "tokenize": False, "enable_thinking": True}
        render = engine.tokenizer.apply_chat_template
        opening = render(ASKED, add_generation_prompt=True, **options).partition("Where?")[2]
        whole = render([*ASKED, reply], **options).partition("Where?")[2]
        opened = opening if "</think>" in whole else opening.partition("<think>")[0]
        written = whole[len(os.path.commonprefix([opened, whole])) :]  # noqa: RUF071
        if opening.rstrip().endswith("<think>") and "</think>" not in written:
            written = f"So.</think>{written}"
        written = written.partition("<|im_end|>")[0]  # One vocabulary has a token "><".
        job = engine.chat(written, ASKED, tools=tools(strict), reasoning_effort="medium")
        assert [(x.name, json.loads(x.arguments)) for x in job.tool_calls] == [("find", ARGUMENTS)]
        assert (job.reasoning, job.text) == ("So." * ("So." in written), "")


@pytest.mark.parametrize("name", FORMS)
def test_a_call_is_read_back(name):
    require_read_back(engine_with(source(name)))


@pytest.mark.parametrize(("name", "vocabulary"), VOCABULARIES.items())
def test_with_the_real_vocabulary_from_a_gguf(name, vocabulary):
    tokenizer = load_tokenizer(MODELS / f"ggml-vocab-{vocabulary}.gguf")
    tokenizer.chat_template = source(name)
    require_read_back(Scripted(tokenizer))


EVERY = [x.stem for x in sorted((MODELS / "templates").glob("*.jinja"))]


@pytest.mark.parametrize("name", [x for x in EVERY if not any(y in x for y in UNUSUAL)])
def test_any_chat_model_is_shown_a_whole_loop_and_makes_a_required_call(name):
    engine, result = engine_with(source(name)), {"role": "tool", "tool_call_id": CALL["id"]}
    reply = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*ASKED, reply, result | {"content": "Up north."}]
    offered = [*tools(False), tool("pick", True, ["side"], side={"enum": ["left"]})]
    job = engine.chat("", messages, tools=offered, tool_choice="pick", reasoning_effort="none")
    assert [(x.name, json.loads(x.arguments)) for x in job.tool_calls] == [
        ("pick", {"side": "left"})
    ]
    assert all(x in engine.prompt_text for x in ("Be brief.", "Finds.", "Norway", "Up north."))
