"""Images in the engine, against each model's own forward pass and `generate`."""

from unittest import mock

import pytest
import torch
from architectures import EXACT, perturbed, unfused
from passes import Loop, prefilled, recorded_passes
from tiny import tiny_model, token_ids, vision_language_model
from vision_models import KINDS, asked, picture, tiny_vlm

import fewbits as fb
from fewbits.errors import InputError, InputTypeError
from fewbits.evaluation.throughput import ThroughputTest
from fewbits.inference import images
from fewbits.inference.engine import Limits, engine_for
from fewbits.inference.images import prompts_of, show
from fewbits.inference.interpreter import _Program
from fewbits.runtime.chat import prompt_ids, user_turn
from fewbits.runtime.chat_requests import ChatFormat
from fewbits.runtime.conversation import Conversation
from fewbits.runtime.images import with_images
from fewbits.runtime.requests import Settings

pytestmark = pytest.mark.filterwarnings("error:.*(fused layers|through transformers)")
EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}

# transformers' attention would multiply an int8 cache in floats, where ours rounds the queries.
INT8 = fb.Recipe(kv_cache=None)


def build(kind, recipe=EXACT):
    model, processor = tiny_vlm(kind)
    model = perturbed(model)
    return fb.quantize_model(model, recipe, "nearest") if recipe else model, processor


def scores_of(model, prompt):
    job = Loop(model).reply(prompt, 1, logprobs=0, scores_prompt=True)
    return torch.tensor([score.logprob for score in job.prompt_scores])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", [EXACT, None, INT8], ids=["exact", "float", "int8"])
@torch.no_grad()
def test_every_position_agrees_with_transformers(kind, recipe):
    model, processor = build(kind, recipe)
    # The second image crosses the end of a chunk.
    inputs = asked(processor, picture(0), picture(1, (24, 50)), question="Why? " * 30)
    ids = inputs["input_ids"][0]
    expected = unfused(model)(**inputs).logits[0]
    picked = expected[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    error = (scores_of(model, *prompts_of(model, inputs)) - picked).abs()
    if recipe == INT8:  # A routing can change where one activation rounds otherwise.
        assert error.quantile(0.95 if "moe" in kind else 1) < 0.15
        return
    assert error.max() < 1e-3
    torch.testing.assert_close(model(**inputs).logits[0], expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(
        fb.generate(model, **inputs, **EIGHT), unfused(model).generate(**inputs, **EIGHT)
    )


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_vl", "qwen3_5"])
def test_a_chunk_may_end_within_an_image(kind, monkeypatch):
    model, processor = build(kind)
    (prompt,) = prompts_of(model, asked(processor, picture(0), picture(1)))
    expected = scores_of(model, prompt)
    monkeypatch.setattr("fewbits.runtime.scheduler._SCORED_ROWS", 3)
    monkeypatch.setattr("fewbits.runtime.scheduler.PAGE", 3)
    with recorded_passes() as passes:
        assert torch.equal(scores_of(model, prompt), expected)
    assert len(passes) > 5


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_padded_batch_with_different_images(kind):
    model, processor = build(kind)
    token = processor.boi_token if kind == "gemma3" else processor.image_token
    texts, pictures = (
        [f"{token}What?", f"Look: {token} and say more."],
        [[picture(0)], [picture(1)]],
    )
    inputs = processor(
        text=texts, images=pictures, padding=True, padding_side="left", return_tensors="pt"
    )
    assert torch.equal(
        fb.generate(model, inputs, **EIGHT), unfused(model).generate(**inputs, **EIGHT)
    )


def test_llava():
    model = fb.quantize_model(perturbed(vision_language_model("llava")), EXACT, "nearest")
    ids = token_ids(1, 30) % 250
    ids[:, 3:19] = 255
    inputs = {"input_ids": ids, "pixel_values": torch.linspace(-1, 1, 768).view(1, 3, 16, 16)}
    assert torch.equal(
        fb.generate(model, inputs, **EIGHT), unfused(model).generate(**inputs, **EIGHT)
    )


@pytest.mark.parametrize("kind", ["idefics3", "gemma4", "qwen3_5"])
def test_an_engine_reuses_an_image_and_tells_it_from_another(kind):
    model, processor = build(kind)
    questions = [(0, "Say what it is."), (0, "Say what it is now."), (1, "Say what it is.")]
    inputs = [asked(processor, picture(seed), question=text) for seed, text in questions]
    with (
        mock.patch.object(images, "prompts_of", wraps=prompts_of) as tower,
        fb.Engine(model, processor.tokenizer) as engine,
    ):
        jobs = [engine.submit(each, **EIGHT).result() for each in inputs]
    assert tower.call_count == 2
    start = prompts_of(model, inputs[0])[0].images
    assert jobs[2].cached_tokens <= start[0].start
    assert jobs[1].cached_tokens >= start[-1].end or kind == "qwen3_5"
    for job, each in zip(jobs, inputs, strict=True):
        assert job.ids == unfused(model).generate(**each, **EIGHT)[0, -8:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_images_that_are_shown_apart_make_the_processors_prompt(kind):
    model, processor = build(kind)
    pictures, tokenizer = [picture(0), picture(1, (24, 50))], processor.tokenizer
    shown = [show(model, processor, each) for each in pictures]
    ours = with_images(prompt_ids(tokenizer, "What is this?", None, shown), shown)
    (theirs,) = prompts_of(model, asked(processor, *pictures))
    assert ours.ids == theirs.ids
    torch.testing.assert_close(scores_of(model, ours), scores_of(model, theirs), rtol=0, atol=1e-3)
    typed = prompt_ids(tokenizer, shown[0].token, None, shown)
    assert typed.count(ours.ids[ours.images[0].start]) == ours.ids.count(
        ours.ids[ours.images[0].start]
    )


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
def test_a_conversation_prefills_an_image_once(kind):
    model, processor = build(kind)
    engine = engine_for(model, processor.tokenizer, "auto", Limits())
    talk = Conversation(
        engine, ChatFormat(processor.tokenizer), None, Settings(2, logit_bias={40: 99})
    )
    talk.images.append(show(model, processor, picture()))
    talk.say("What?", print, print)
    with recorded_passes() as passes:
        talk.say("Why?", print, print)
    assert prefilled(passes) < 32


def conversation(kind, system=None, context=None):
    model, processor = build(kind)
    engine = engine_for(model, processor.tokenizer, None, Limits(context))
    talk = Conversation(engine, ChatFormat(processor.tokenizer), system, Settings(2))
    return talk, show(model, processor, picture())


def test_a_refused_message_keeps_its_images_unless_they_are_the_cause():
    talk, shown = conversation("idefics3", context=128)
    talk.images.append(shown)
    with pytest.raises(InputError, match="shorten it"):
        talk.say("Why? " * 200, print, print)
    assert len(talk.images) == 1
    talk.images *= 50
    with pytest.raises(InputError, match="images are dropped"):
        talk.say("Why?", print, print)
    assert not talk.images


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_5"])
def test_a_reply_that_spells_an_images_token_does_not_take_the_image(kind):
    talk, shown = conversation(kind)
    starts = []
    for reply in "x", shown.token:
        said = [
            ({"role": "user", "content": "Hi"}, []),
            ({"role": "assistant", "content": reply}, []),
        ]
        prompt = talk._prompt([*said, (user_turn("Why?", [shown]), [shown])])
        starts.append(prompt.images[0].start - len(prompt.ids))
    assert starts[0] == starts[1]


def test_a_hybrid_drafts_after_an_image_and_a_short_question():
    model, processor = build("qwen3_5")
    text = "Hello there<|vision_start|><|image_pad|><|vision_end|>What?"
    inputs = processor(text=text, images=[picture()], return_tensors="pt")
    drafted = fb.generate(model, inputs, draft=build("qwen3_5")[0], **EIGHT)
    assert torch.equal(drafted, fb.generate(model, inputs, draft=None, **EIGHT))


def test_one_prompt_needs_no_batch_axis_but_qwens_pixels_need_their_grid():
    model, processor = build("qwen3_5")
    inputs = dict(asked(processor, picture()))
    flat = {k: x[0] if x.shape == inputs["input_ids"].shape else x for k, x in inputs.items()}
    assert torch.equal(fb.generate(model, flat, 2), fb.generate(model, inputs, 2))
    with pytest.raises(InputError, match="need their image_grid_thw"):
        fb.generate(model, {k: x for k, x in inputs.items() if k != "image_grid_thw"}, 2)
    with pytest.raises(InputTypeError, match="take no use_cache"):
        fb.generate(model, inputs, 2, use_cache=True)


def test_an_engine_keeps_only_so_many_bytes_of_images(monkeypatch):
    model, processor = build("idefics3")
    monkeypatch.setattr(images, "KEPT_BYTES", 1)
    recent = images.RecentPrompts(model)
    with mock.patch.object(images, "prompts_of", wraps=prompts_of) as tower:
        for seed in 0, 0, 1, 0:
            recent.of(asked(processor, picture(seed)))
    assert tower.call_count == 3


def test_mistakes_are_named():
    model, processor = build("idefics3")
    inputs = asked(processor, picture())
    with pytest.raises(InputError, match="do not match their tokens"):
        fb.generate(model, [1, 2, 3], 2, pixel_values=inputs["pixel_values"])
    with pytest.raises(InputError, match="fills no cache with images"):
        fb.generate(model, inputs, 2, cache=fb.KVCache(model.config))
    with pytest.raises(InputError, match="NaN"):
        fb.generate(model, dict(inputs, pixel_values=inputs["pixel_values"] * torch.nan), 2)
    with pytest.raises(InputTypeError, match="take no num_beams"):
        fb.generate(model, inputs, 2, num_beams=2)
    with pytest.raises(InputError, match="no vision tower"):
        prompts_of(tiny_model(), inputs)


def test_the_report_times_a_float_model_in_transformers_own_code():
    model, processor = build("idefics3", None)
    trial = ThroughputTest([token_ids(1, 8)], processor.tokenizer, model.config, 64)
    with mock.patch.object(_Program, "run", autospec=True, side_effect=_Program.run) as steps:
        assert trial.run(model).tokens_per_second
        assert not steps.called
        fb.generate(model, [1, 2], 1)
        assert steps.called
