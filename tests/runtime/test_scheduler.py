"""Which tokens share a pass, and who gets the places and the memory."""

import random

import pytest
from architectures import DECODERS, HYBRIDS, quantized
from passes import Loop, prefilled, recorded_passes
from tiny import byte_tokenizer, tiny_model, token_ids

import fewbits as fb
from fewbits.inference.engine import Limits, engine_for
from fewbits.runtime.pages import PAGE
from fewbits.runtime.pool import Pool
from fewbits.runtime.requests import BusyError, Settings

INT8, LONG = fb.Recipe("int4:g32"), {"max_position_embeddings": 8192}
TEXT = token_ids(4000).tolist()
PAGE_BYTES = PAGE * 160  # of the tiny Llama, whose eight rows for a token have 16 codes and a scale
SAMPLED = {"temperature": 0.7, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def model():
    return quantized("llama", INT8, **LONG)


def test_the_context_is_the_models_own_and_memory_comes_with_the_tokens(model):
    loop, used = Loop(model), []
    assert loop.engine.context == 8192
    job = loop.submit(TEXT[:90], 8000)
    while len(job.ids) < 110:
        loop.step()
        used.append(loop.store.usage.nbytes / PAGE_BYTES)
    assert used == [1] * 7 + [2] * 96 + [3] * 7


def test_a_sliding_layer_holds_only_its_window():
    model = quantized("mistral", INT8, sliding_window=100, **LONG)
    loop, held = Loop(model), []
    job = loop.submit(TEXT[:50], 1000)
    loop.finish(lambda: held.append(loop.store.usage.nbytes))
    assert max(held) <= 4 * PAGE_BYTES  # The first page stays cached, since the prompt is in it.
    assert job.ids == Loop(model, cache_memory=10 * PAGE_BYTES).reply(TEXT[:50], 1000).ids
    assert Loop(model, cache_memory=10 * PAGE_BYTES).reply(TEXT, 3).ids == loop.reply(TEXT, 3).ids


def test_a_second_turn_prefills_only_what_is_new(model):
    loop = Loop(model)
    first = loop.reply(TEXT[:250], 60)
    second = [*first.prompt, *first.ids, *TEXT[1000:1020]]
    with recorded_passes() as passes:
        job = loop.reply(second, 8)
    assert (job.cached_tokens, prefilled(passes)) == (309, 21)
    assert job.ids == Loop(model).reply(second, 8).ids


def test_choices_share_one_prefill_and_its_pages(model):
    loop, held = Loop(model), []
    with recorded_passes() as passes:
        jobs = loop.submit(TEXT[: 10 * PAGE + 5], 4, n=6)
        loop.finish(lambda: held.append(loop.store.usage.nbytes))
    assert prefilled(passes) == 10 * PAGE + 5 + 5  # Each needs the last token's logits.
    assert max(held) == (10 + 6) * PAGE_BYTES
    assert len({tuple(job.ids) for job in jobs}) == 1


def test_prefixes_are_shared_only_within_a_scope(model):
    loop = Loop(model)
    counts = [loop.reply(TEXT[:200], 1, cache_scope=scope).cached_tokens for scope in "aba"]
    assert counts == [0, 0, 199]


@pytest.mark.parametrize("is_decoding", [False, True])
def test_a_short_request_is_answered_during_a_long_prefill(model, is_decoding):
    loop = Loop(model)
    if is_decoding:
        loop.submit([7], 100)
        loop.step()
    long = loop.submit(TEXT, 1)
    loop.step()
    short = loop.submit([*TEXT[:30], *TEXT[500:700]], 5)
    with recorded_passes() as passes:
        loop.step()
        loop.step()
    assert short.ids
    assert not long.ids
    assert (passes[0][0] == 1) == is_decoding


def test_short_requests_do_not_starve_a_long_one(model):
    loop = Loop(model)
    long = loop.submit(TEXT[:960], 1)
    for step in range(10):
        loop.submit(TEXT[1000 + step : 1500], 1)
        loop.step()
    assert long.has_ended


def test_no_request_takes_every_place(model):
    loop = Loop(model, max_batch=4, max_queue=4)
    many = loop.submit(TEXT[:20], 50, n=8, **SAMPLED)
    for _ in range(4):
        loop.step()
    assert sum(bool(job.ids) for job in many) == 4
    others = [loop.submit([token], 5) for token in range(4)]
    with pytest.raises(BusyError):
        loop.submit([9], 5)
    loop.step()
    assert [len(job.ids) for job in others] == [1, 1, 1, 0]
    loop.finish()
    expected = Loop(model).reply(TEXT[:20], 50, **SAMPLED).scores
    assert all(job.scores == expected for job in many)


def test_a_prefix_is_looked_up_before_anything_is_evicted(model):
    loop = Loop(model, cache_memory=6 * PAGE_BYTES)
    loop.reply(TEXT[:400], 1)
    other, again = loop.submit(TEXT[1000:1090], 1), loop.submit([*TEXT[:400], 1, 2, 3], 1)
    loop.finish()
    assert (other.cached_tokens, again.cached_tokens) == (0, 400)


def test_prefixes_go_first_and_then_a_request_is_preempted_and_resumed(model):
    prompts = [TEXT[first : first + 150] for first in (0, 200, 400)]
    expected = [Loop(model).reply(prompt, 200, **SAMPLED).scores for prompt in prompts]
    for pages, is_preempted in (12, False), (7, True):
        loop, held = Loop(model, "lookup", cache_memory=pages * PAGE_BYTES), []
        loop.reply(TEXT[1000:1500], 1)
        jobs = [loop.submit(prompt, 200, **SAMPLED) for prompt in prompts]
        loop.finish(lambda: held.append((loop.store.usage.nbytes, loop.engine.load[1])))  # noqa: B023
        assert [job.scores for job in jobs] == expected
        assert max(held)[0] == pages * PAGE_BYTES
        assert any(waiting for _, waiting in held) == is_preempted


def test_finished_requests_do_not_fill_the_memory(model):
    loop = Loop(model)
    for first in range(100):
        loop.reply(TEXT[first * 20 : first * 20 + 20], 1)
    assert loop.store.usage.nbytes <= 33 * PAGE_BYTES


MODELS = {
    "llama": lambda: quantized("llama", INT8, **LONG),
    "sliding": lambda: quantized(DECODERS["gemma4"][0], INT8, **DECODERS["gemma4"][1] | LONG),
    "hybrid": lambda: quantized("lfm2", INT8, **HYBRIDS["lfm2"][1] | LONG),
    "not quantized": lambda: tiny_model(**LONG),
}


@pytest.mark.parametrize("name", MODELS)
def test_random_traffic_in_little_memory_changes_no_reply_and_leaks_none(name):
    model, chance = MODELS[name](), random.Random(0)
    loop, jobs = Loop(model, "lookup" if name == "llama" else None, 5, cache_memory=900_000), []
    for index in range(16):
        prompt = [
            *TEXT[: chance.choice([0, 96, 150, 192, 300])],
            *TEXT[1000 + 99 * index :][: chance.randint(1, 99)],
        ]
        jobs.append(loop.submit(prompt, chance.randint(1, 40), **SAMPLED))
        for _ in range(chance.randrange(6)):
            loop.step()
        if index % 5 == 4:
            chance.choice(jobs).cancel()
    loop.finish()
    assert sum(job.cached_tokens for job in jobs) >= 192
    for job in jobs:
        alone = Loop(model).reply(job.prompt, len(job.result().ids), **SAMPLED)
        assert job.scores == alone.scores
    loop.store.clear()
    assert loop.store.usage.nbytes == 0


def test_models_that_share_a_pool_share_one_limit(model):
    def run(memory):
        limits = Limits(None, 2, 8, memory, pool := Pool())
        engines = [engine_for(model, byte_tokenizer(), None, limits) for _ in range(2)]
        settings, used = Settings(2 * PAGE, min_new_tokens=2 * PAGE), []
        prompts = [
            [(engine, [index + 1, row] * 20) for row in range(2)]
            for index, engine in enumerate(engines)
        ]
        jobs = [x.submit([(ids, settings)])[0] for each in prompts for x, ids in each]
        while not all(job.has_ended for job in jobs):
            for engine in engines:
                engine.step()
                used.append(pool.usage.nbytes / PAGE_BYTES)
        return [job.result().ids for job in jobs], max(used)

    (expected, most), (found, used) = run(None), run(4 * PAGE_BYTES)
    # Each reply needs three pages, which is more than an even share of four.
    assert (found, most, used) == (expected, 12, 4)
