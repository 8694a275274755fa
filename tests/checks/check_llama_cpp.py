"""llama.cpp runs our GGUF files, and we run those of its converter and its quantizer.

`make llama-cpp` runs this, since llama.cpp is slow to build. FEWBITS_LLAMA_CPP names the folder of
its source.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from architectures import rope
from gguf_embedders import EMBEDDERS, embedder, vectors
from gguf_embedders import TEXTS as EMBEDDED
from gguf_models import (
    IDS,
    NAMES,
    assistant,
    drafted,
    float_model,
    is_fused,
    outputs,
    quantized_for_gguf,
    saved,
    saved_with_head,
    tensors_in,
    values_in,
    write,
)
from safetensors.torch import load_file, save_file
from support import relative_error
from tiny import TEXTS, byte_tokenizer, logits, tiny_model, trained_tokenizer

import fewbits as fb
from fewbits.checkpoints.tokenizers import find_tokenizer
from fewbits.gguf.file.ends import ends_in
from fewbits.gguf.file.reader import GgufFile
from fewbits.inference.adapter import describe_path

SOURCE = Path(os.environ["FEWBITS_LLAMA_CPP"])
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MORE_TEXTS = [
    "In 1969, 3 astronauts flew 384,400 km; 0.125 * 8 = 1.000 and 12345678901 is odd.",
    "class A:\n    def f(self):\n        return {'a': [1, 2]}  # ok\r\n\n\nint main() { x->y++; }",
    "Привет, мир! Γειά κόσμε. مرحبا بالعالم. こんにちは世界。",
    "नमस्ते दुनिया। 안녕하세요",
]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def peer_of(path, **options):
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    return llama_cpp.Llama(str(path), n_ctx=512, verbose=False, **threads | options)


def their_outputs(path, ids=IDS):
    """Returns what `outputs` does, as llama.cpp computes it."""
    kind, tokens = gguf.GGUFReader(path).fields["general.architecture"].contents(), ids[0].tolist()
    is_bert = kind in ("bert", "modern-bert")
    if not is_bert and kind != "t5":
        peer = peer_of(path, logits_all=True)
        peer.eval(tokens)
        return torch.tensor(np.array(peer.scores[: len(tokens)]))
    peer = peer_of(path, embedding=is_bert, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_NONE)

    def run(step, tokens):
        peer._batch.set_batch(tokens, 0, logits_all=True)
        assert step(peer.ctx, peer._batch.batch) == 0

    run(llama_cpp.llama_encode, tokens)
    if is_bert:
        values, shape = llama_cpp.llama_get_embeddings(peer.ctx), (len(tokens), peer.n_embd())
    else:
        run(llama_cpp.llama_decode, tokens[:20])
        values, shape = llama_cpp.llama_get_logits(peer.ctx), (20, peer.n_vocab())
    return torch.tensor(np.ctypeslib.as_array(values, shape))


def typical_error(actual, expected):
    """The median over positions, since rounding may send a few tokens to other experts."""
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.mark.parametrize("name", NAMES)
def test_logits(tmp_path, name):
    model = float_model(name)
    # llama.cpp caches keys and values in float16, and rounds the inputs of Q8_0 to 8 bits.
    assert relative_error(their_outputs(write(model, tmp_path / "a.gguf")), outputs(model)) < 0.005
    path = write(quantized_for_gguf(model), tmp_path / "b.gguf")
    # Some random models amplify that rounding, so the limit is what it costs in our own kernels.
    rounding = typical_error(outputs(fb.load_model(path, compute="int8:g32")), outputs(model))
    assert typical_error(their_outputs(path), outputs(model)) < 1.5 * rounding + 0.005


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize(
    "format", ["int4", "int5", "iq4", "mxfp4", "bf16", "q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs"]
)
def test_types(tmp_path, name, format):
    model = quantized_for_gguf(float_model(name, **WIDE), format)
    assert typical_error(their_outputs(write(model, tmp_path / "m.gguf")), outputs(model)) < 0.04


# The converter wants a few settings under the names that published configs have.
AS_PUBLISHED = {
    "gpt2": {"n_ctx": 128},
    "gpt_neox": {"rotary_pct": 0.25},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    # llama.cpp knows the published model's gating function by its sizes.
    "glm4_moe_lite": {"scoring_func": "sigmoid", "first_k_dense_replace": 1},
    "modernbert": {"layer_norm_eps": 1e-5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
}


def nemotron_as_published(config):
    marks = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(marks[kind] for kind in config.pop("layers_block_type"))
    return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def converted(folder, models):
    """Saves the models, and returns a function from a name to its file by llama.cpp's converter.

    A model that is None has been saved already.
    """
    for name, model in models.items():
        if model:
            saved(model, folder / name)
        config = json.loads((path := folder / name / "config.json").read_text())
        if config["model_type"] == "nemotron_h":
            config = nemotron_as_published(config)
        if config["model_type"] == "qwen3_vl_moe":  # Published experts are [inputs, outputs].
            stored = load_file(weights := folder / name / "model.safetensors")
            turned = {k: x.mT.contiguous() for k, x in stored.items() if ".experts." in k}
            save_file(stored | turned, weights)
        path.write_text(json.dumps(config | AS_PUBLISHED.get(config["model_type"], {})))
    script = Path(__file__).with_name("convert_without_tokenizers.py")
    command = [sys.executable, script, SOURCE, *(folder / name for name in models)]
    subprocess.run(command, capture_output=True, check=True)

    def file_of(name):
        assert not (error := folder / f"{name}.error").exists(), error.read_text()
        return folder / f"{name}.gguf"

    return file_of


# It also assumes what published models have, such as Gemma 3's five sliding layers in six.
SIX = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
CONVERTED = {name: {} for name in NAMES} | {
    "gemma3": SIX,
    "gemma4": {"final_logit_softcapping": 3.0},
    "ministral3": rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0),
    "granite4 dense": {"position_embedding_type": None, "intermediate_size": 32},
}
# It takes none of these, or loses something of them.
for each in "ministral", "xlm-roberta", "yarn with a gain", "gemma3 with vision", "modernbert":
    del CONVERTED[each]
del CONVERTED["gemma4 unified"]  # It takes that decoder only within the whole model.


@pytest.fixture(scope="module")
def their_files(tmp_path_factory):
    models = {name: float_model(name, **changes) for name, changes in CONVERTED.items()}
    return converted(tmp_path_factory.mktemp("converted"), models)


@pytest.mark.parametrize("name", CONVERTED)
def test_we_read_the_converters_file(their_files, name):
    ours, model = (
        outputs(fb.load_model(their_files(name), compute="none")),
        float_model(name, **CONVERTED[name]),
    )
    if name.startswith("nemotron"):  # Without RoPE, the logits do not show the rows' order.
        key = "model.layers.2.mixer.q_proj.weight"
        assert torch.equal(
            *(x.get_parameter(key) for x in (fb.load_model(their_files(name)), model))
        )
    if name == "t5":  # Their file lacks the scaling of the last hidden state.
        assert relative_error(ours, outputs(model) * model.config.d_model**0.5) < 1e-4
    else:
        assert relative_error(ours, outputs(model)) < 1e-4


LINEAR = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
LATENT = {"kv_lora_rank": 256, "q_lora_rank": 32}
QUANTIZED = {
    "gpt2": WIDE, "gpt_neox": WIDE, "phi3": WIDE, "granitemoe": WIDE, "mixtral": WIDE,
    "qwen3_next": WIDE | LINEAR, "qwen3_5": WIDE | LINEAR,
    **dict.fromkeys(("glm4_moe", "lfm2_moe", "nemotron_h latent experts"), WIDE),
    "modernbert with silu": WIDE,
    **dict.fromkeys(("glm4_moe_lite", "deepseek_v2"), WIDE | LATENT),
}  # fmt: skip


@pytest.fixture(scope="module")
def their_wide_files(tmp_path_factory):
    models = {name: float_model(name, **changes) for name, changes in QUANTIZED.items()}
    return converted(tmp_path_factory.mktemp("wide"), models)


def requantized(source, kind, path):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread, options.allow_requantize = gguf.LlamaFileType[kind], 1, True
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
    return path


@pytest.mark.parametrize("file_type", ["Q4_K_M", "Q3_K_M", "IQ4_XS"])
@pytest.mark.parametrize("name", QUANTIZED)
def test_we_read_the_quantizers_file(their_wide_files, tmp_path, name, file_type):
    narrow = requantized(their_wide_files(name), f"MOSTLY_{file_type}", tmp_path / "narrow.gguf")
    decoded = fb.load_model(requantized(narrow, "ALL_F32", tmp_path / "decoded.gguf"))
    model = fb.load_model(narrow)
    for key, parameter in decoded.named_parameters():
        torch.testing.assert_close(model.get_parameter(key) + 0, parameter + 0, rtol=0, atol=1e-7)
    formats = {k: str(x.format) for k, x in model.named_parameters() if isinstance(x, fb.Tensor)}
    # No packed format holds blocks that run along both axes of one matrix.
    assert [k for k, x in formats.items() if x == "float32" and "kv_b_proj" not in k] == []
    assert describe_path(model).startswith("fused") or not is_fused(model)
    if any(key.endswith(".vocab_size") for key in values_in(narrow)):  # It has no tokenizer.
        assert typical_error(their_outputs(narrow), outputs(model)) < 0.05


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        "deepseek_v3 in whole blocks",
        "glm4_moe_lite",
        "deepseek_v2",
        "nemotron_h latent experts",
    ],
)
def test_no_tensor_stays_wide_that_llama_cpp_quantizes(run, quantize, tmp_path, name):
    source = saved(float_model(name, **WIDE | (LINEAR if name == "qwen3_5" else {})), "source")
    assert run("convert", source, "--to", "gguf", "-o", "wide.gguf")[0] == 0
    quantize("--to", "gguf", "--weights", "q4_k", source=source, output="m.gguf")
    theirs = requantized(tmp_path / "wide.gguf", "MOSTLY_Q4_K_M", tmp_path / "theirs.gguf")
    ours, theirs = (
        {key for key, (kind, _) in tensors_in(path).items() if "Q" not in kind}
        for path in ("m.gguf", theirs)
    )
    assert ours <= theirs
    assert (
        typical_error(their_outputs("m.gguf"), outputs(fb.load_model("m.gguf", compute="none")))
        < 0.04
    )


def test_what_the_quantizer_makes_of_our_file_is_not_called_damaged(tmp_path):
    model = fb.quantize_model(float_model("llama"), fb.Recipe("int8", "int8"), "search")
    wide = requantized(Path(write(model, tmp_path / "a.gguf")), "ALL_F32", tmp_path / "b.gguf")
    for path in wide, requantized(wide, "MOSTLY_Q8_0", tmp_path / "c.gguf"):
        assert relative_error(outputs(fb.load_model(path, compute="none")), outputs(model)) < 0.05


def loads_with_its_head(path):
    options = llama_cpp.llama_model_default_params()
    options.load_mtp = True
    if model := llama_cpp.llama_model_load_from_file(str(path).encode(), options):
        llama_cpp.llama_model_free(model)
    return bool(model)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_next",
        "qwen3_5",
        "qwen3_5_moe",
        "deepseek_v3 in whole blocks",
        "glm4_moe",
        "glm4_moe_lite",
        "nemotron_h latent experts",
    ],
)
def test_prediction_heads(run, quantize, tmp_path, name):
    saved_with_head(name, source := f"{name} with a head")
    quantize("--to", "gguf", "--method", "nearest", source=source, output="m.gguf")
    assert run("convert", source, "--to", "gguf", "-o", "wide.gguf")[0] == 0
    assert loads_with_its_head("m.gguf")
    assert typical_error(their_outputs("wide.gguf"), outputs(fb.load_model(source))) < 0.01
    if name.startswith("deepseek"):  # Their converter leaves its head out.
        return
    file = converted(tmp_path, {source: None})(source)
    assert run("convert", file, "--to", "float", "-o", "back")[0] == 0
    assert run("convert", source, "--like", file, "-o", "like.gguf")[0] == 0
    byte_tokenizer().save_pretrained("back")
    assert run("convert", "back", "--to", "gguf", "-o", "again.gguf")[0] == 0
    block = f"blk.{fb.load_model(source).config.num_hidden_layers}."
    theirs, *ours = (
        {key: x.flatten() for key, (_, x) in tensors_in(path).items() if key.startswith(block)}
        for path in (file, "wide.gguf", "like.gguf", "again.gguf")
    )
    assert f"{block}nextn.eh_proj.weight" in theirs
    for each in ours:
        torch.testing.assert_close(each, theirs)


def their_draft(target, draft, length=6):
    """Returns what `drafted` does, as llama.cpp computes it from the target's own cache."""
    peer, tokens = peer_of(target), IDS[0, : length + 1].tolist()
    with torch.no_grad():
        state = fb.load_model(target).model(IDS[:, :length]).last_hidden_state[0, -1].numpy()
    loading, options = llama_cpp.llama_model_default_params(), peer.context_params
    loading.load_mtp = True
    options.ctx_other, options.ctx_type = peer.ctx, llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    model = llama_cpp.llama_model_load_from_file(str(draft).encode(), loading)
    assert model
    context = llama_cpp.llama_init_from_model(model, options)
    assert context
    peer.eval(tokens[:-1])  # Making the draft's context empties the cache that they share.
    batch = llama_cpp.llama_batch_ext_init(context)
    row = llama_cpp.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(state))
    assert llama_cpp.llama_batch_ext_add_token(batch, 0, tokens[-1]) == 0
    assert llama_cpp.llama_batch_ext_set_embd_state(batch, 0, row)
    assert llama_cpp.llama_batch_ext_set_pos(batch, 0, ctypes.byref(ctypes.c_int32(length)))
    assert llama_cpp.llama_batch_ext_set_output_logits(batch, 0, True)
    assert llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    found = llama_cpp.llama_get_logits(context)
    found = torch.tensor(np.ctypeslib.as_array(found, (1, peer.n_vocab())))
    llama_cpp.llama_batch_ext_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return found


@pytest.mark.parametrize("is_ordered", [False, True])
def test_gemma_4s_assistant(tmp_path, is_ordered):
    target = write(float_model("gemma4 experts"), tmp_path / "target.gguf")
    model = assistant(use_ordered_embeddings=is_ordered)
    draft = write(model, tmp_path / "m.gguf")
    theirs = converted(tmp_path, {"draft": model})("draft")
    model.config.use_ordered_embeddings = False  # llama.cpp computes every token's logit.
    assert relative_error(their_draft(target, draft), drafted(model)) < 0.005
    assert relative_error(drafted(fb.load_model(theirs, compute="none")), drafted(model)) < 1e-4


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(run, name):
    source = embedder(name, "source")
    assert run("convert", source, "--to", "gguf", "-o", "m.gguf")[0] == 0
    peer, values = peer_of("m.gguf", embedding=True), values_in("m.gguf")
    longest = values[f"{values['general.architecture']}.context_length"]
    for text, expected in zip(EMBEDDED, vectors(source), strict=True):
        *tokens, last = peer.tokenize(text.encode())
        peer._batch.set_batch([*tokens[: longest - 1], last], 0, logits_all=True)
        peer._ctx.kv_cache_clear()
        peer._ctx.decode(peer._batch)
        pointer = llama_cpp.llama_get_embeddings_seq(peer.ctx, 0)
        assert llama_cpp.llama_model_n_embd_out(peer.model) == len(expected)
        actual = torch.tensor(np.ctypeslib.as_array(pointer, expected.shape))
        assert torch.cosine_similarity(actual, expected, 0) > 0.9999


@pytest.mark.parametrize("name", ["gemma-4", "phi-3", "qwen2", "qwen35", "llama-bpe", "refact"])
def test_we_end_a_reply_where_llama_cpp_does(name):
    peer = peer_of(path := SOURCE / f"models/ggml-vocab-{name}.gguf", vocab_only=True)
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    theirs = [x for x in range(peer.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, x)]
    assert sorted(ends_in(GgufFile(path).values)) == theirs


@pytest.mark.parametrize(
    ("name", "model"), [("gemma-4", "gemma4 experts"), ("qwen35", "qwen3"), ("llama-bpe", "llama")]
)
def test_token_types_are_the_converters(tmp_path, name, model):
    theirs = SOURCE / f"models/ggml-vocab-{name}.gguf"
    ours = written_vocabulary(tmp_path, find_tokenizer(theirs), model)[1]
    ours, theirs = (GgufFile(Path(x)).values["tokenizer.ggml.token_type"] for x in (ours, theirs))
    pairs = enumerate(zip(ours, theirs, strict=False))
    assert [(index, a, b) for index, (a, b) in pairs if a != b and b != gguf.TokenType.UNUSED] == []


def written_vocabulary(tmp_path, tokenizer, name="llama"):
    """Returns llama.cpp's tokenizer for a file that we wrote, and the file."""
    model = float_model(name, vocab_size=len(tokenizer))
    path = write(model, tmp_path / "m.gguf", tokenizer)
    return peer_of(path, embedding="bert" in name), path


def assert_same_tokens(peer, tokenizer, texts):
    for text in texts:
        assert peer.tokenize(text.encode(), special=True) == tokenizer(text).input_ids


@pytest.mark.parametrize(
    "name",
    ["gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o", "tekken", "deepseek-v3", "sentencepiece"],
)
def test_small_tokenizers(tmp_path, name):
    tokenizer = trained_tokenizer(name)
    # After a special token, llama.cpp's SentencePiece adds a space that transformers' does not.
    texts = TEXTS[: 3 if name == "sentencepiece" else None] + MORE_TEXTS
    assert_same_tokens(written_vocabulary(tmp_path, tokenizer)[0], tokenizer, texts)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("openai-community/gpt2", "llama"),
        ("EleutherAI/pythia-160m", "llama"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "llama"),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert"),
        ("google-bert/bert-base-cased", "bert"),
        ("FacebookAI/roberta-base", "bert"),
        ("FacebookAI/xlm-roberta-base", "bert"),
        ("google-t5/t5-small", "t5"),
        ("answerdotai/ModernBERT-base", "modernbert"),
        ("HuggingFaceTB/SmolLM3-3B", "smollm3"),
    ],
)
def test_real_tokenizers(tmp_path, test_data, source, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    peer, path = written_vocabulary(tmp_path, tokenizer, name)
    prose = (test_data / "wikitext-2/test.txt").read_text("utf-8")[:20_000].strip()
    texts, again = [*TEXTS[:3], *MORE_TEXTS, prose], find_tokenizer(path)
    assert [again(text).input_ids for text in texts] == tokenizer(texts).input_ids
    if "MiniLM" in source:  # llama.cpp strips accents otherwise in Devanagari and Hangul.
        texts.remove(MORE_TEXTS[-1])
    assert_same_tokens(peer, tokenizer, texts)
    assert peer.token_eos() == (tokenizer.sep_token_id or tokenizer.eos_token_id)


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "phi-3",
        "qwen2",
        "qwen35",
        "gemma-4",
        "refact",
        "bert-bge",
        "deepseek-llm",
    ],
)
def test_the_vocabularies_in_llama_cpps_source(tmp_path, name):
    """Each comes with texts, and the ids that the model's own tokenizer gave for them."""
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().split("\n")
    cases = [(text, [*map(int, line.split())]) for text, line in zip(texts, lines, strict=False)]
    tokenizer = find_tokenizer(path)
    for text, ids in cases:
        # transformers' SentencePiece does not add its space to a text that starts with one.
        if not (text.startswith(" ") and name in ("llama-spm", "phi-3")):
            assert tokenizer.encode(text, add_special_tokens=False) == ids
    # Gemma 3 has the vocabulary of Gemma 4, as the other kind of tokenizer.
    for model in {"gemma-4": ["gemma4 experts", "gemma3"], "bert-bge": ["bert"]}.get(
        name, ["llama"]
    ):
        peer = written_vocabulary(tmp_path, tokenizer, model)[0]
        for text, ids in cases:
            assert peer.tokenize(text.encode(), add_bos=False) == ids
    if name == "phi-3":
        turn = b"<|user|>\nHello<|end|>\n<|assistant|>\n"
        theirs = peer_of(path, vocab_only=True)
        assert peer.tokenize(turn, special=True) == theirs.tokenize(turn, special=True)


def test_the_same_tokens_end_a_reply(tmp_path):
    tokenizer, model = trained_tokenizer("gpt-2"), tiny_model(vocab_size=600)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<stop>", "<halt>", "<go>"]})
    ends = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(["<stop>", "<halt>"])]
    model.generation_config.eos_token_id = ends
    peer = peer_of(path := write(model, tmp_path / "m.gguf", tokenizer))
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    assert [x for x in range(600) if llama_cpp.llama_vocab_is_eog(vocabulary, x)] == ends
    assert sorted(fb.load_model(path).generation_config.eos_token_id) == ends


def test_a_real_chat_model(tmp_path, test_data):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    model = fb.quantize_model(fb.load_model(CHAT), "iq4", "search")
    peer = peer_of(path := write(model, tmp_path / "m.gguf", tokenizer))
    prose = (test_data / "wikitext-2/test.txt").read_text("utf-8")
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    assert_same_tokens(peer, tokenizer, [*TEXTS, *MORE_TEXTS, chat, prose])
    ids = torch.tensor([tokenizer(prose).input_ids[:256]])
    exact = logits(fb.load_model(path, compute="none"), ids)[0]
    theirs = relative_error(their_outputs(path, ids), exact)
    assert theirs < 2 * relative_error(logits(model, ids)[0], exact)
    reply = peer.create_chat_completion(turn, temperature=0, max_tokens=100)["choices"][0]
    assert "Paris" in reply["message"]["content"]
    assert reply["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "source",
    [
        "openai-community/gpt2",
        "EleutherAI/pythia-160m",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-t5/t5-small",
        "answerdotai/ModernBERT-base",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
    ],
)
def test_other_real_models(run, source):
    assert run("convert", source, "--to", "gguf", "-o", "m.gguf")[0] == 0
    text = "The capital of France is Paris, and the capital of Italy is Rome. " * 2
    ids = find_tokenizer("m.gguf")(text, return_tensors="pt").input_ids
    expected = outputs(fb.load_model(source), ids)
    assert relative_error(outputs(fb.load_model("m.gguf", compute="none"), ids), expected) < 1e-4
    assert relative_error(their_outputs("m.gguf", ids), expected) < 0.01
