"""The tokenizer and the chat templates that need no transformers, against transformers' own."""

from pathlib import Path

import pytest
import transformers
from huggingface_hub import try_to_load_from_cache
from jinja2.exceptions import SecurityError, TemplateError
from tiny import TEXTS, byte_tokenizer, trained_tokenizer

from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.inference.compiling import tokenizer_data
from fewbits.runtime.text.chat_template import TRIAL_TOOL, ChatTemplate
from fewbits.runtime.text.rendering import render
from fewbits.runtime.text.tokenizer import PlainTokenizer

CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": {"where": "<é>"}}}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": TEXTS[2]},
    {"role": "assistant", "content": "So.", "tool_calls": [CALL]},
    {"role": "tool", "content": TEXTS[3], "tool_call_id": "c"},
    {"role": "user", "content": TEXTS[1]},
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}\n  {% if loop.index > 3 %}{% break %}{% endif %}\n"
    "  {{ m | tojson }}\n{% endfor %}\n{{ eos_token }}{{ unk_token is defined }}\n",
    "{{ tools | tojson(indent=2, sort_keys=True) }}{{ messages | tojson(True) }}{{ documents }}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% generation %}{% set ns.n = ns.n + 1 %}"
    "{% set inner = 1 %}{{ m.role }}{% endgeneration %}{{ inner }}{% endfor %}{{ ns.n }}",
    "{{ strftime_now('%Y') }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ add_generation_prompt }}",
    {"default": "plain", "tool_use": "{{ tools | length }}"},
]
REAL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2",
    "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct",
    "EleutherAI/pythia-160m",
)  # fmt: skip


def assert_agrees(theirs):
    ours = PlainTokenizer(tokenizer_data(theirs))
    for text in *TEXTS, " ".join(theirs.all_special_tokens), "":
        for flag in True, False:
            ids = theirs.encode(text, add_special_tokens=flag)
            assert ours.encode(text, add_special_tokens=flag) == ids
            assert ours.decode(ids, flag) == theirs.decode(ids, flag)
    for tools in (None, [TRIAL_TOOL]) if theirs.chat_template else ():
        options = {"tools": tools, "add_generation_prompt": not tools, "tokenize": False}
        assert ours.apply_chat_template(TURNS, **options) == theirs.apply_chat_template(
            TURNS, **options
        )
        assert ChatTemplate(ours).ids(TURNS) == ChatTemplate(theirs).ids(TURNS)


@pytest.mark.parametrize("kind", ["qwen2", "sentencepiece"])
def test_a_kind_of_tokenizer(kind):
    (tokenizer := trained_tokenizer(kind)).backend_tokenizer.enable_truncation(4)
    assert_agrees(tokenizer)


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_template(template):
    (tokenizer := byte_tokenizer()).chat_template = template
    assert_agrees(tokenizer)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REAL)
def test_a_real_tokenizer_and_its_template(name):
    if not isinstance(path := try_to_load_from_cache(name, "tokenizer.json"), str):
        pytest.skip(f"{name} is not in the hub's cache")
    assert_agrees(load_tokenizer(str(Path(path).parent)))


def test_a_tokenizer_with_code_of_its_own_is_left_to_transformers():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _decode(self, *args, **kwargs):
            return super()._decode(*args, **kwargs).replace("never tried", "!")

    assert tokenizer_data(Shouting(tokenizer_object=byte_tokenizer().backend_tokenizer)) is None


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("{{ raise_exception('no') }}", TemplateError),
        ("{{ messages.append(1) }}", SecurityError),
        ("{{ dict.__globals__.json }}", SecurityError),
        ("{{ dict.update(messages[0], a=1) }}", TemplateError),
        ("{{ namespace(__html__=1) }}", SecurityError),
    ],
)
def test_a_template_stays_in_its_sandbox(template, error):
    with pytest.raises(error):
        render(template, TURNS)
