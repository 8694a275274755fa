"""A weight that is about to be trained is never left packed in silence."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from support import relative_error
from tiny import logits, tiny_model, token_ids

import fewbits as fb
from fewbits.hf import FewbitsConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(model, labels=None):
    """How far the loss falls."""
    ids, losses = token_ids(4, 16), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-4)
    for _ in range(12):
        loss = model(ids, labels=ids if labels is None else labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[0] - losses[-1]


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [*range(100)]},
    ],
    ids=["tables", "layers", "lora on tables", "tokens"],
)
def test_adapters_learn_as_on_floats_and_save(tmp_path, kind, settings):
    def base():
        return fb.quantize_model(tiny_model(kind), fb.Recipe("nf4", compute=None))

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    model = adapted(base())
    assert train(model) == pytest.approx(train(adapted(base().dequantize())), rel=0.02)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(base(), tmp_path)
    assert relative_error(logits(again), logits(model)) < 1e-5
    assert isinstance(again.base_model.model.model.layers[0].mlp.up_proj.weight, fb.Tensor)


def test_resized_embeddings_are_saved(tmp_path):
    model = fb.quantize_model(tiny_model("qwen2"))
    model.resize_token_embeddings(264)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    saved = fb.load_tensors(tmp_path / "adapter_model.safetensors")
    table = saved["base_model.model.model.embed_tokens.weight"]
    assert torch.equal(table, model.get_input_embeddings().weight)


def test_a_head_that_the_checkpoint_lacks_stays_plain(tiny_folder, tmp_path):
    def classifier(**options):
        torch.manual_seed(0)
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(tiny_folder, dtype=torch.float32, **options)

    model = classifier(quantization_config=FewbitsConfig("nf4"))
    assert torch.equal(model.score.weight, classifier().score.weight)
    assert model.score.weight.requires_grad
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, fb.Tensor)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    assert train(model, torch.tensor([0, 1, 1, 0])) > 0.05
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"score\.weight did not come from the checkpoint"):
        fb.quantize_model(classifier())


@pytest.mark.filterwarnings("error")
def test_a_dequantized_model_is_not_taken_for_a_fresh_one(tiny_folder):
    model = fb.quantize_model(fb.quantize_model(fb.load_model(tiny_folder)).dequantize())
    assert isinstance(model.lm_head.weight, fb.Tensor)


@pytest.mark.parametrize(
    "unfreeze", [lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)]
)
def test_unfreezing_unpacks(unfreeze):
    model = fb.quantize_model(tiny_model(), fb.Recipe(compute=None))
    before, weight = logits(model), model.model.layers[1].mlp.down_proj.weight
    with pytest.warns(UserWarning, match="is unpacked to torch.float32"):
        unfreeze(weight)
    assert (type(weight), weight.requires_grad) == (torch.nn.Parameter, True)
    assert relative_error(logits(model), before) < 1e-5
    assert train(model) > 0.05


def test_a_weight_that_cannot_be_unpacked_says_so():
    weight = fb.quantize_model(torch.nn.Linear(32, 4)).weight
    view = weight.T
    with pytest.warns(UserWarning, match="stays packed"):
        weight.requires_grad_()
    assert isinstance(view, fb.Tensor)


def test_a_parameter_that_is_made_packed_stays_so_until_it_changes():
    weight = torch.nn.Parameter(fb.quantize(torch.randn(4, 32), "int4"))
    for each in weight.requires_grad_(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)):
        assert (type(each), each.requires_grad) == (fb.Tensor, True)
    weight.sum().backward()
    with pytest.warns(UserWarning, match="is now stored in float32"):
        torch.optim.SGD([weight], 1e-3).step()


def test_quantizing_leaves_adapters_trainable():
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(modules_to_save=["down_proj"]))
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    fb.quantize_model(model)
    assert {name for name, p in model.named_parameters() if p.requires_grad} == trained
    assert isinstance(model.get_input_embeddings().weight, fb.Tensor)


MERGES = {
    "merge_and_unload": lambda m: m.merge_and_unload(),
    "safe_merge": lambda m: m.merge_and_unload(safe_merge=True),
    "merge_adapter": lambda m: m.merge_adapter() or m,
}


def with_small_adapters(recipe, kind="llama", config=None):
    """The adapted model, its logits, and how far those are from the base model's."""
    base = fb.quantize_model(tiny_model(kind), recipe)
    before = logits(base)
    model = peft.get_peft_model(base, config or peft.LoraConfig(target_modules="all-linear")).eval()
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.005 * torch.randn_like(parameter)
    return model, logits(model), relative_error(before, logits(model))


@pytest.mark.parametrize("merge", MERGES.values(), ids=MERGES)
@pytest.mark.parametrize(
    ("format", "kind", "config"),
    [
        ("nf4", "llama", None),
        ("int8", "gpt2", None),
        ("e4m3:none", "llama", None),
        ("int4", "llama", peft.LoraConfig(target_modules="all-linear", use_dora=True)),
        ("int4", "qwen2", peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])),
        ("int4", "llama", peft.IA3Config()),
    ],
    ids=["nf4", "gpt2", "unscaled", "dora", "tables", "ia3"],
)
def test_a_merged_model_gives_the_adapters_outputs(merge, format, kind, config):
    recipe = fb.Recipe(format, compute=None)
    model, expected, change = with_small_adapters(recipe, kind, copy.deepcopy(config))
    assert relative_error(logits(merge(model)), expected) < change / 100


def test_a_merged_model_is_unmerged_saved_and_quantized_again(tmp_path):
    model, expected, change = with_small_adapters(fb.Recipe("nf4", compute=None))
    with pytest.warns(UserWarning, match=r"quantize_model\(model.dequantize\(\)\)"):
        model.merge_adapter()
    model.unmerge_adapter()
    merged = model.merge_and_unload()
    assert relative_error(logits(merged), expected) < change / 100
    fb.save_model(merged, tmp_path / "merged")
    assert torch.equal(logits(fb.load_model(tmp_path / "merged")), logits(merged))
    again = fb.quantize_model(merged.dequantize(), fb.Recipe("int8", compute=None))
    assert again.model.layers[0].mlp.up_proj.weight.format == fb.Format("int8")
    assert relative_error(logits(again), expected) < change
