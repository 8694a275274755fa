"""Each architecture, in each class that its checkpoints name, against transformers' `generate`."""

import copy
import json

import pytest
import torch
import transformers
from architectures import DECODERS, ENCODERS, HYBRIDS, LONGROPE, perturbed
from tiny import byte_tokenizer, tiny_model, token_ids, vision_language_model
from vision_models import tiny_vlm

import fewbits as fb
from fewbits.inference.fusion.architectures import ARCHITECTURES, architecture_of

LONG = {"max_position_embeddings": 512}
TEXT = {name: (kind, LONG | more) for name, (kind, more) in (DECODERS | HYBRIDS).items()}
_LONGROPE = LONGROPE | LONG
TEXT |= {
    # The first is past LongRoPE's limit in its longer prompt, and the second passes it in a reply.
    "phi3 longrope": ("phi3", _LONGROPE | {"original_max_position_embeddings": 135}),
    "phi3 longrope later": ("phi3", _LONGROPE | {"original_max_position_embeddings": 144}),
    # These are not in the table, and have no KV cache.
    "mamba": ("mamba", LONG | {"state_size": 8}),
    "rwkv": ("rwkv", LONG | {"context_length": 512, "attention_hidden_size": 64}),
}
# Each vision-language class, with the entry of its text model.
WRAPPERS = {
    "llava": "llama", "idefics3": "llama", "smolvlm": "llama", "mistral3": "ministral3",
    "gemma3": "gemma3", "paligemma": "gemma", "gemma4": "gemma4", "qwen2_vl": None,
    "qwen2_5_vl": None, "qwen3_5": "qwen3_5", "qwen3_5_moe": "qwen3_5_moe", "lfm2_vl": "lfm2",
    "qwen3_vl": None, "qwen3_vl_moe": None,
}  # fmt: skip
_VISION = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 4,
}  # fmt: skip
_TOWERS = {
    "llava": {"model_type": "clip_vision_model"},
    "mistral3": {"model_type": "pixtral", "head_dim": 16},
    "gemma4": {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    **{
        name: {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
        for name in ("qwen3_5", "qwen3_5_moe")
    },
}
SEQ2SEQ = ["t5", "flan-t5"]
NAMES = [*TEXT, *(f"{name} with vision" for name in WRAPPERS), *SEQ2SEQ]
QUICK = {
    "llama",
    "granite4",
    "qwen3_5 with vision",
    "llava with vision",
    "mamba",
    "phi3 longrope",
    "t5",
}


def built(name):
    if name in TEXT:
        return tiny_model(TEXT[name][0], **TEXT[name][1])
    if name in ENCODERS:
        kind = getattr(transformers, ENCODERS[name][0])
        return kind(kind.config_class(**ENCODERS[name][1] | {"eos_token_id": 257})).eval()
    kind = name.removesuffix(" with vision")
    if kind.startswith("qwen3_vl"):
        with torch.device("cpu"):  # It is saved, and so needs values.
            return tiny_vlm(kind)[0]
    if WRAPPERS[kind] is None:
        return vision_language_model(kind, **LONG)
    text = built(WRAPPERS[kind]).config
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.to_dict(), vision_config=_VISION | _TOWERS.get(kind, {})
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def expected_ids(model, prompt):
    ids = torch.tensor([prompt])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8)
    return found[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def _marks(name):
    # test_architectures.py also compares each plain decoder with transformers.
    return [] if name in QUICK else pytest.mark.slow if name in DECODERS else pytest.mark.exhaustive


@pytest.mark.parametrize("name", [pytest.param(name, marks=_marks(name)) for name in NAMES])
def test_quantize_generate_and_engine(run, name, short_timings):
    original, tokenizer = perturbed(built(name)), byte_tokenizer()
    original.generation_config.eos_token_id = tokenizer.eos_token_id
    original.save_pretrained("float")
    tokenizer.save_pretrained("float")
    # With float32 products, the only difference from transformers is the order of the sums.
    options = "--method", "nearest", "--compute", "fp32", "--max-tokens", 32, "--context", 32
    status, _, err = run("quantize", "float", "-o", "out", *options)
    assert status == 0, err
    model, reference = fb.load_model("out"), copy.deepcopy(original)
    assert type(model) is type(original)
    reference.load_state_dict({name: x + 0 for name, x in model.state_dict().items()})

    prompts = [token_ids(length).clamp(max=250).tolist() for length in (5, 140)]
    for ours, theirs in (model, reference), (fb.load_model("float"), original):
        with fb.Engine(ours, tokenizer) as engine:
            jobs = [engine.submit(prompt, 8) for prompt in prompts]
        for prompt, job in zip(prompts, jobs, strict=True):
            expected = expected_ids(theirs, prompt)
            assert job.result().ids == expected
            generated = fb.generate(ours, prompt, 8, attention_mask=[1] * len(prompt))
            assert generated[0, -len(expected) :].tolist() == expected

    status, out, err = run("generate", "out", "Hi", "--max-new-tokens", 8, "--json")
    assert status == 0, err
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}]).input_ids
    expected = tokenizer.decode(expected_ids(reference, prompt), skip_special_tokens=True)
    assert json.loads(out)["text"] == expected


def test_each_architecture_that_generates_from_text_is_tried():
    with torch.device("meta"):
        tried = {
            type(module).__name__
            for name in NAMES
            for module in built(name).modules()
            if architecture_of(module)
        }
    untried = {folder for folder, name in ARCHITECTURES if name not in tried}
    # tests/inference/test_architectures.py compares these, which take no text or write none.
    assert untried == {"bert", "roberta", "xlm_roberta", "modernbert", "vit", "whisper"}
