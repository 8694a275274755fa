"""What `fewbits quantize` chooses when no option names a format."""

import json
import re

import pytest
from tiny import byte_tokenizer, tiny_model

import fewbits as fb


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose MLP is wide enough for trellis codes."""
    folder = tmp_path_factory.mktemp("models") / "wide"
    tiny_model(hidden_size=128, intermediate_size=512, num_hidden_layers=1).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def formats_in(folder):
    weights = fb.load_model(folder).named_parameters()
    return {name: str(x.format) for name, x in weights if isinstance(x, fb.Tensor)}


def test_the_default_loses_less_than_iq4_in_no_more_bytes(quantize, run, wide):
    uniform = quantize("--weights", "iq4", "--json", output="uniform", source=wide)
    mixed = quantize("--json", source=wide)
    assert 0.95 * uniform["bytes"] < mixed["bytes"] <= uniform["bytes"]
    assert mixed["kl"] < 0.9 * uniform["kl"]
    assert formats_in("out")["model.layers.0.mlp.down_proj.weight"].startswith("tcq")
    assert {*formats_in("uniform").values()} == {"iq4:g32", "int8:g32"}

    for kind, output in ("gguf", "a.gguf"), ("compressed-tensors", "a"):
        status, _, err = run("convert", "out", "--to", kind, "-o", output)
        assert (status, f"`fewbits quantize ORIGINAL --to {kind} -o OUT`" in err) == (1, True)


def test_a_large_vocabulary_gets_more_bits_for_its_common_tokens(quantize, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 128, "vocab_size": 16384}
    model = tiny_model(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    for each in model, byte_tokenizer():
        each.save_pretrained(tmp_path / "large")
    quantize("--bits", 4.7, "--method", "search", source=tmp_path / "large")
    assert formats_in("out")["model.embed_tokens.weight"] == "tcq4:residual=1/4"


@pytest.mark.parametrize("options", ["--effort quick", "--method nearest", "--accumulate fp32"])
def test_the_quick_methods_and_named_sums_keep_one_format(quantize, wide, options):
    quantize(*options.split(), source=wide)
    assert {*formats_in("out").values()} == {"iq4:g32", "int8:g32"}


def test_formats_that_the_user_names_are_obeyed(quantize, tmp_path):
    (tmp_path / "some.toml").write_text('[overrides]\n"*.o_proj" = "nf4:g64"\n')
    quantize("--recipe", "some.toml", "--embeddings", "int7:g32")
    formats = formats_in("out")
    assert formats["model.embed_tokens.weight"] == "int7:g32"
    assert formats["model.layers.0.self_attn.o_proj.weight"] == "nf4:g64"
    assert len({*formats.values()}) > 3
    (tmp_path / "all.toml").write_text('[overrides]\n"*" = "int5:g32"\n')
    quantize("--recipe", "all.toml", output="all")
    assert {*formats_in("all").values()} == {"int5:g32"}


def test_a_format_that_needs_no_calibration_is_not_charged_for_it(run, wide):
    bf16, int4 = (
        json.loads(run("estimate", wide, "--weights", name, "--embeddings", name, "--json")[1])[
            "quantizing"
        ]
        for name in ("bf16", "int4")
    )
    assert 0 < 4 * bf16["seconds"] < int4["seconds"]


def test_estimate_gives_the_cost_of_quantizing(run, quantize, wide):
    quick, normal, best = (
        json.loads(run("estimate", wide, "--effort", effort, "--json")[1])["quantizing"]
        for effort in ("quick", "normal", "best")
    )
    assert 0 < quick["seconds"] < normal["seconds"] < best["seconds"]
    assert 500e6 < quick["memory"] < normal["memory"] < best["memory"]
    saved = quantize("--effort", "quick", "--json", source=wide)["bytes"]
    assert quick["disk"] == pytest.approx(2 * saved, rel=0.15)
    sentence = r"Quantizing it takes .* minute.* of memory, and .* of\s+disk"
    assert re.search(sentence, run("estimate", wide)[1], re.DOTALL)
    assert json.loads(run("estimate", "out", "--json")[1])["quantizing"] is None
