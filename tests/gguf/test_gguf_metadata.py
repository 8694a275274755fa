"""What a GGUF file says beside its weights: tokens, their ends, sampling and the context."""

import gguf
import pytest
from architectures import rope
from gguf_models import float_model, saved, values_in, write
from tiny import byte_tokenizer, tiny_model, trained_tokenizer
from tokenizers import AddedToken, normalizers

import fewbits as fb
from fewbits.checkpoints.tokenizers import find_tokenizer
from fewbits.execution.batches import longest_context
from fewbits.gguf.file import tokenizer as stored_tokenizer
from fewbits.gguf.file.sampling import restore

Token = gguf.TokenType


def with_tokens(tokenizer, special, plain=()):
    tokenizer.add_tokens([*special], special_tokens=True)
    tokenizer.add_tokens([*plain])
    return tokenizer


def types_in(path):
    values = values_in(path)
    return dict(
        zip(*(values[f"tokenizer.ggml.{x}"] for x in ("tokens", "token_type")), strict=True)
    )


def test_gemma_4_has_its_tool_and_channel_tokens_printed(tmp_path):
    printed = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"]
    printed += ["<tool_response|>", '<|"|>']
    tokenizer = with_tokens(trained_tokenizer("sentencepiece"), [*printed, "<turn|>"])
    model = float_model("gemma4 experts", vocab_size=len(tokenizer))
    types = types_in(path := write(model, tmp_path / "m.gguf", tokenizer))
    assert ({types[x] for x in printed}, types["<turn|>"]) == ({Token.USER_DEFINED}, Token.CONTROL)
    added = find_tokenizer(path).added_tokens_decoder.values()
    assert {token.content for token in added if token.special} >= {*printed}


def test_an_added_token_that_looks_special_is_a_control_token(tmp_path):
    tokenizer = with_tokens(byte_tokenizer(), [], ["<|fim_prefix|>", "<unused7>", "<think>"])
    types = types_in(write(tiny_model(vocab_size=261), tmp_path / "m.gguf", tokenizer))
    assert [*types.values()][-3:] == [Token.CONTROL, Token.CONTROL, Token.USER_DEFINED]


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|end|>", "<|user|>"], ["<|end|>", "</s>"]),
        (["<turn|>", "<|tool_response>"], ["<turn|>", "<|tool_response>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>", "</s>"]),
    ],
)
def test_a_file_ends_a_reply_at_the_tokens_that_llama_cpp_knows(tmp_path, tokens, ends):
    tokenizer = with_tokens(byte_tokenizer(), tokens)
    tokenizer.eos_token, tokenizer.chat_template = "<s>", None
    path = write(tiny_model(vocab_size=261, eos_token_id=256), tmp_path / "m.gguf", tokenizer)
    found = fb.load_model(path).generation_config.eos_token_id
    assert (found[0], {*tokenizer.convert_ids_to_tokens(found[1:])}) == (256, {*ends})


def test_the_end_that_only_the_template_shows_gets_a_key(tmp_path):
    tokenizer = with_tokens(byte_tokenizer(), ["<over>"])
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}<over>{% endfor %}<s>"
    values = values_in(write(tiny_model(vocab_size=259), tmp_path / "m.gguf", tokenizer))
    assert values["tokenizer.ggml.eot_token_id"] == 258
    assert values["tokenizer.ggml.eos_token_ids"] == [257, 258]


def test_a_file_like_the_base_models_gains_the_fine_tunes_end(run):
    tokenizer, model = (
        with_tokens(byte_tokenizer(), ["<over>"]),
        float_model("llama", vocab_size=259),
    )
    write(model, "base.gguf", tokenizer)
    tokenizer.eos_token = "<over>"
    assert (
        run("convert", saved(model, "tuned", tokenizer), "--like", "base.gguf", "-o", "m")[0] == 0
    )
    assert values_in("m")["tokenizer.ggml.eot_token_id"] == 258


def test_a_normalizer_that_llama_cpp_lacks_is_refused(tmp_path):
    (tokenizer := byte_tokenizer()).backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(ValueError, match="would not normalize"):
        write(tiny_model(), tmp_path / "m.gguf", tokenizer)


def test_a_mask_token_keeps_taking_the_space_before_it(tmp_path):
    tokenizer = with_tokens(byte_tokenizer(), [AddedToken("[MASK]", lstrip=True)])
    path = write(float_model("modernbert", vocab_size=259), tmp_path / "m.gguf", tokenizer)
    assert find_tokenizer(path)("a [MASK] b").input_ids == tokenizer("a[MASK] b").input_ids


@pytest.mark.parametrize(("name", "starts"), [("llama-bpe", True), ("glm4", False)])
def test_a_bos_is_added_where_llama_cpp_does_by_default(name, starts):
    keys = {"model": "gpt2", "pre": name, "tokens": ["<s>", "a"], "bos_token_id": 0}
    tokenizer = stored_tokenizer.read({f"tokenizer.ggml.{k}": x for k, x in keys.items()})
    assert tokenizer("a").input_ids == [0] * starts + [1]


def test_loading_takes_the_files_sampling_settings(tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    settings |= {"repetition_penalty": 1.1, "suppress_tokens": [3, 4]}
    (model := tiny_model()).generation_config.update(**settings)
    again = fb.load_model(write(model, tmp_path / "m.gguf")).generation_config
    assert {name: getattr(again, name) for name in settings} == settings


def test_sampling_settings_are_written_without_do_sample(tmp_path):
    (model := tiny_model()).generation_config.temperature = 0.5
    assert values_in(write(model, tmp_path / "m.gguf"))["general.sampling.temp"] == 0.5


def test_settings_mean_what_they_do_in_llama_cpp():
    greedy, unfiltered = (tiny_model().generation_config for _ in range(2))
    restore(greedy, {"general.sampling.temp": 0.0, "general.sampling.top_k": 5})
    restore(unfiltered, {"general.sampling.top_k": -1})
    assert (bool(greedy.do_sample), unfiltered.do_sample, unfiltered.top_k) == (False, True, 0)
    with pytest.raises(ValueError, match="penalty_repeat cannot be 0"):
        restore(greedy, {"general.sampling.penalty_repeat": 0.0})


def test_named_templates_come_back_under_their_names(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "a", "rag-2": "b"}
    path = write(tiny_model(), tmp_path / "m.gguf", tokenizer)
    assert values_in(path)["tokenizer.chat_templates"] == ["rag-2", "tool_use"]
    assert find_tokenizer(path).chat_template == tokenizer.chat_template


@pytest.mark.parametrize(
    ("name", "changes", "context"),
    [
        ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=128), 512),
        ("llama", rope("linear", factor=2.0), 256),
        ("llama", rope("dynamic", factor=2.0), 128),  # llama.cpp cannot scale so.
        *((name, {}, 128) for name in ("llama3 rope", "longrope", "gemma3")),
    ],
)
def test_the_context_is_scaled_once(tmp_path, name, changes, context):
    model = float_model(name, **changes)
    for path in tmp_path / "first.gguf", tmp_path / "second.gguf":
        model = fb.load_model(write(model, path))
        values = values_in(path)
        assert values[f"{values['general.architecture']}.context_length"] == context
        assert longest_context(model) == context
