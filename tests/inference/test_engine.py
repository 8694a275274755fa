import threading
from unittest import mock

import pytest
import torch
from architectures import DECODERS, HYBRIDS, quantized
from passes import prefilled, recorded_passes
from tiny import byte_tokenizer, tiny_model, token_ids

import fewbits as fb
from fewbits.inference.engine import Limits, engine_for
from fewbits.runtime.chat import usable_context
from fewbits.runtime.chat_requests import ChatFormat
from fewbits.runtime.conversation import Conversation
from fewbits.runtime.requests import BusyError, Settings
from fewbits.runtime.runner import GraphRunner

INT8, LONG = fb.Recipe("int4:g32"), {"max_position_embeddings": 512}
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    made = quantized("llama", INT8, **LONG)
    made.generation_config.eos_token_id = None
    return made


@pytest.fixture
def held():
    """An event, until which the engine's prefill waits."""
    go, run = threading.Event(), GraphRunner.run

    def waiting(self, chunks, places, *position):
        assert position or go.wait(60)
        return run(self, chunks, places, *position)

    with mock.patch.object(GraphRunner, "run", waiting):
        yield go
        go.set()


def prompts():
    shared = token_ids(300).tolist()
    own = token_ids(8, 140).flip(1).tolist()
    cuts = [(1, 0), (2, 0), (129, 0), (130, 5), (257, 0), (200, 129), (3, 30), (300, 1)]
    return [shared[:a] + tail[:b] for (a, b), tail in zip(cuts, own, strict=True)]


MODELS = {
    "int8 products": lambda: quantized("llama", INT8, **LONG),
    "float products": lambda: quantized("mixtral", **LONG),
    "sliding": lambda: quantized(DECODERS["gemma3"][0], INT8, **DECODERS["gemma3"][1] | LONG),
    "narrow cache": lambda: quantized("llama", fb.Recipe(kv_cache="int8"), **LONG),
    "not quantized": lambda: tiny_model(**LONG),
    "hybrid": lambda: quantized(HYBRIDS["lfm2"][0], INT8, **HYBRIDS["lfm2"][1] | LONG),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_is_the_same_to_the_bit_alone_and_in_a_crowd(name):
    model, settings = MODELS[name](), {"logprobs": 2, "temperature": 0.5, "seed": 3}
    alone = []
    for prompt in prompts():
        with fb.Engine(model, TOKENIZER, None) as engine:
            alone.append(engine.submit(prompt, 12, **settings).result())
    with fb.Engine(model, TOKENIZER, max_batch=5) as engine:
        jobs = [engine.submit(prompt, 12, **settings) for prompt in prompts() * 2]
    assert [job.scores for job in jobs] == [job.scores for job in alone] * 2
    assert sum(job.cached_tokens for job in jobs) > 900


def test_greedy_replies_are_those_of_generate(model):
    with fb.Engine(model, TOKENIZER, quantized("llama", fb.Recipe("int3"), **LONG)) as engine:
        jobs = [engine.submit(prompt, 30) for prompt in prompts()]
    for job in jobs:
        mask = [1] * len(job.prompt)
        expected = fb.generate(model, job.prompt, 30, attention_mask=mask, draft=None)[0].tolist()
        assert job.prompt + job.ids == expected
        assert job.text == "".join(job) == TOKENIZER.decode(job.ids, skip_special_tokens=True)
        assert job.finish_reason == "length"


def test_log_probabilities_are_the_models():
    model, prompt = quantized(**LONG), token_ids(140).tolist()
    with fb.Engine(model, TOKENIZER) as engine:
        engine.submit(prompt, 1).result()
        job = engine.submit(
            prompt, 3, logprobs=4, scores_prompt=True, temperature=2, seed=0
        ).result()
        assert engine.submit(prompt, 0, logprobs=0, scores_prompt=True).result().ids == []
    ids = torch.tensor([prompt + job.ids])
    with torch.no_grad():
        expected = tiny_like(model)(ids).logits[0, :-1].log_softmax(-1)
    scores = job.prompt_scores + job.scores
    assert [score.token for score in scores] == ids[0, 1:].tolist()
    ours = torch.tensor([[score.logprob, *(p for _, p in score.top)] for score in scores])
    theirs = torch.cat([expected.gather(1, ids[:, 1:].T), expected.topk(4).values], 1)
    assert torch.allclose(ours, theirs, atol=1e-3)


def tiny_like(model):
    """Transformers' own model with the same values."""
    plain = tiny_model(**LONG)
    plain.load_state_dict({name: value + 0 for name, value in model.state_dict().items()})
    return plain


def test_penalties_bias_and_min_p(model):
    with fb.Engine(model, TOKENIZER) as engine:

        def ids(**settings):
            return engine.submit([1, 2, 3], 30, **settings).result().ids

        greedy = ids()
        assert ids(logit_bias={9: 100}) == [9] * 30
        assert greedy[0] not in ids(logit_bias={greedy[0]: -100})
        assert len({*ids(presence_penalty=100)}) == 30 > len({*greedy})
        assert ids(logit_bias={9: 100}, frequency_penalty=40).count(9) == 3
        assert ids(temperature=1, min_p=1) == ids(temperature=1e-30) == greedy != ids(temperature=1)
        with mock.patch.object(model.generation_config, "repetition_penalty", 3.0):
            expected = fb.generate(model, [1, 2, 3], 30)[0, 3:].tolist()
        assert ids(repetition_penalty=3) == expected != greedy


def test_limits(model, held):
    with fb.Engine(model, TOKENIZER, context=50, max_batch=1, max_queue=1) as engine:
        for prompt, count, cause in ([1] * 50, None, "50 in all"), ([1] * 40, 11, "up to 11"):
            with pytest.raises(ValueError, match=cause):
                engine.submit(prompt, count)
        for prompt, cause in ("", "empty"), ([258], "from 0 to 257"):
            with pytest.raises(ValueError, match=cause):
                engine.submit(prompt)
        first, second = engine.submit([1] * 40), engine.submit([2])
        with pytest.raises(BusyError):
            engine.submit([3])
        second.cancel()
        third = engine.submit([3], 2)
        held.set()
    assert (len(first.ids), second.finish_reason, len(third.ids)) == (10, "cancelled", 2)
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit([1])


def test_a_context_that_is_too_short_is_refused_for_a_model_without_a_limit():
    with pytest.raises(ValueError, match="must be at least 2, not 1"):
        usable_context(None, 1)


def test_a_request_must_fit_the_cache_memory(model):
    with fb.Engine(model, TOKENIZER, cache_memory=32_000) as engine:  # A token takes 160 bytes.
        with pytest.raises(ValueError, match="cache memory holds 192"):
            engine.submit([1] * 192, 1)
        assert len(engine.submit([1] * 150, logit_bias={257: -100}).result().ids) == 42
    with pytest.raises(ValueError, match="holds no request"):
        fb.Engine(model, TOKENIZER, cache_memory=1000)


def test_one_failure_harms_no_other_request(model, held):
    with fb.Engine(model, TOKENIZER) as engine:
        good, bad = (
            engine.submit([1, 2], 20),
            engine.submit([1, 2], 20, logit_bias=dict.fromkeys(range(258), -torch.inf)),
        )
        held.set()
        with pytest.raises(ValueError, match="not finite"):
            bad.result()
        assert good.result().ids == engine.submit([1, 2], 20).result().ids


def test_a_conversation_keeps_its_cache_and_forgets_the_oldest_exchanges():
    model = quantized(**LONG)
    engine, notes = engine_for(model, TOKENIZER, "lookup", Limits(120)), []
    conversation = Conversation(engine, ChatFormat(TOKENIZER), "S", Settings(10))
    with recorded_passes() as passes:
        for turn in range(8):
            pieces = []
            passes.clear()
            conversation.say(f"Question {turn}", pieces.append, notes.append)
            *before, reply = conversation._system + [turn for turn, _ in conversation._messages]
            ids = TOKENIZER.apply_chat_template(before, add_generation_prompt=True).input_ids
            assert len(ids) <= 110
            assert before[0]["content"] == "S"
            assert turn == 0 or notes or prefilled(passes) < len(ids) - 12
            expected = fb.generate(model, ids, 10, attention_mask=[1] * len(ids))[0, len(ids) :]
            assert "".join(each.text for each in pieces) == reply["content"]
            assert reply["content"] == TOKENIZER.decode(expected, skip_special_tokens=True)
    assert "context is full" in notes[0]
    assert before[1]["content"] != "Question 0"
    with pytest.raises(ValueError, match="room for 110"):
        conversation.say("x" * 120, print, print)
