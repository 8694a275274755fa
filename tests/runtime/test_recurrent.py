"""Recurrent states: taking guesses back, resuming from snapshots, and transformers' caches."""

import copy

import pytest
import torch
import transformers
from architectures import EXACT, HYBRIDS, quantized, unfused
from passes import Loop, prefilled, recorded_passes
from tiny import logits, token_ids

import fewbits as fb
from fewbits.inference.kv_cache import CACHE
from fewbits.inference.runners import graph_runner
from fewbits.runtime.pages import MOST_GUESSES, CachedSequence
from fewbits.runtime.runner import Chunk
from fewbits.runtime.store import Store

TEXT, END = token_ids(4000).tolist(), 257
MIXERS = "qwen3_5", "lfm2", "nemotron_h"
SCORED = {"logprobs": 1}


def build(name, recipe=fb.Recipe(), **more):  # noqa: B008
    kind, changes = HYBRIDS[name]
    return quantized(kind, recipe, **changes | {"max_position_embeddings": 8192} | more)


@pytest.fixture(scope="module")
def model():
    return build("qwen3_5")


def assert_guesses_leave_no_trace(runner, tolerance=0):
    def decoded(plan):
        store, found = Store(runner), []
        store.open(sequence := CachedSequence(TEXT, 5), 0)
        for right, wrong, revocable in [(5, 0, 0), *plan]:
            tokens = [*TEXT[sequence.computed :][:right], *[7] * wrong]
            store.reserve(sequence, len(tokens))
            chunk = Chunk(sequence, tokens, len(tokens), sequence.computed > 0, revocable)
            found += runner.run([chunk], store.places)[:right].tolist()
            store.commit(sequence, sequence.computed + right)
        return torch.tensor(found)

    # The last three passes add to the log without committing, as a draft's do.
    plan = [
        (1, 3, 3),
        (3, 1, 3),
        (16, 0, 15),
        (2, 14, 15),
        (1, 0, 1),
        (1, 0, 2),
        (2, 2, 6),
        (1, 0, 0),
    ]
    torch.testing.assert_close(decoded(plan), decoded([(1, 0, 0)] * 27), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", MIXERS)
def test_guesses_that_are_taken_back_leave_no_trace(name, native_isa):
    assert_guesses_leave_no_trace(graph_runner(build(name)))


@pytest.mark.parametrize("name", MIXERS)
def test_they_leave_none_in_the_interpreter(name, monkeypatch):
    model = build(name, EXACT)
    monkeypatch.setenv("FEWBITS_ISA", "reference")
    assert_guesses_leave_no_trace(graph_runner(model), 1e-5)


@pytest.mark.parametrize("name", MIXERS)
def test_a_history_without_its_reasoning_resumes_where_it_differs(name):
    model = build(name)
    history, opening = TEXT[:300], [1, 2, 3, 4]  # The template opens a reply with its reasoning.
    loop = Loop(model)
    loop.reply(history + opening, 40)
    second = [*history, *TEXT[1000:1030], *opening]
    with recorded_passes() as passes:
        job = loop.reply(second, 8, **SCORED)
    assert (job.cached_tokens, prefilled(passes)) == (300, 34)
    assert job.scores == Loop(model).reply(second, 8, **SCORED).scores


def test_a_history_with_its_reply_resumes_after_that(model):
    loop = Loop(model, "lookup")
    first = loop.reply(TEXT[:250], 60, logit_bias={5: 4, 6: 4})
    second = [*first.prompt, *first.ids, *TEXT[1000:1020]]
    job = loop.reply(second, 8)
    assert job.cached_tokens >= 309
    assert job.ids == Loop(model).reply(second, 8).ids


def test_reasoning_is_dropped_after_many_calls_of_tools(model):
    loop, prompt = Loop(model), TEXT[:600]
    for call in range(40):
        prompt = [*prompt, *loop.reply(prompt, 2).ids, *TEXT[1000 + 20 * call :][:20]]
    assert loop.reply([*TEXT[:597], *TEXT[3000:3050]], 1).cached_tokens == 597


def test_another_conversation_resumes_after_the_system_prompt(model):
    loop, system = Loop(model), [*TEXT[:200], END]
    loop.reply([*system, *TEXT[1000:1100]], 1)
    job = loop.reply(prompt := [*system, *TEXT[2000:2100]], 4, **SCORED)
    assert job.cached_tokens == 201
    assert job.scores == Loop(model).reply(prompt, 4, **SCORED).scores


def test_a_place_where_prompts_have_parted_serves_the_next_one(model):
    loop = Loop(model)
    prompts = ([*TEXT[:150], *TEXT[first:][:60]] for first in (1000, 2000, 3000))
    assert [loop.reply(prompt, 1).cached_tokens for prompt in prompts] == [0, 0, 150]


def test_choices_share_one_prefill(model):
    loop = Loop(model)
    with recorded_passes() as passes:
        loop.submit(TEXT[:700], 3, n=4)
        loop.finish()
    assert prefilled(passes) == 700 + 3
    assert passes[2] == [1, -1, -1, -1]


def test_snapshots_stay_within_the_cache_memory(model):
    limit = 8 * graph_runner(model).state_bytes
    loop, held = Loop(model, cache_memory=limit), []
    for first in range(20):
        loop.submit(TEXT[first * 50 :][: MOST_GUESSES + 30], 2)
        loop.finish(lambda: held.append(loop.store.usage.nbytes))
    assert limit / 2 < max(held) <= limit
    loop.store.clear()
    assert loop.store.usage.nbytes == 0


def test_a_snapshot_whose_pages_are_gone_makes_room_before_any_page(model):
    loop = Loop(model)
    for first in 0, 500:
        loop.reply(TEXT[first:][:100], 2)
    while loop.store._tree.evict():
        pass
    loop.reply(TEXT[1000:1100], 2)
    loop.store.limit = loop.store.usage.nbytes
    assert loop.store._make_room(graph_runner(model).state_bytes)
    assert loop.reply(TEXT[1000:1101], 2).cached_tokens == 100


@pytest.mark.parametrize("name", MIXERS)
@torch.no_grad()
def test_the_core_and_transformers_take_turns_on_one_cache(name):
    model, ids = build(name, EXACT), token_ids(2, 24)
    plain, cache, found = unfused(model), transformers.DynamicCache(config=model.config), []
    for index, piece in enumerate(ids.split([7, 1, 1, 5, 1, 1, 8], 1)):
        if index == 4:  # as beam search does
            cache.reorder_cache(torch.tensor([0, 1]))
        found.append((plain if index % 3 == 1 else model)(piece, **{CACHE: cache}).logits)
    assert cache.get_seq_length() == 24
    torch.testing.assert_close(torch.cat(found, 1), logits(plain, ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MIXERS)
def test_beam_search_and_a_callers_cache(name):
    model, ids = build(name, EXACT), token_ids(1, 9)
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    beams = options | {"num_beams": 3}
    assert torch.equal(model.generate(ids, **beams), unfused(model).generate(ids, **beams))
    cache = fb.KVCache(model.config, "fp32")
    first = fb.generate(model, ids, **options, cache=cache)
    expected = unfused(model).generate(ids, max_new_tokens=12, min_new_tokens=12)
    assert torch.equal(fb.generate(model, first, **options, cache=copy.deepcopy(cache)), expected)


def test_a_convolution_that_an_earlier_release_packed_runs_fused():
    model = build("lfm2", fb.Recipe("int8", compute=None, overrides={"*.conv.conv": "int8"}))
    assert isinstance(model.model.layers[0].conv.conv.weight, fb.Tensor)
    assert graph_runner(model).pass_time
    torch.testing.assert_close(logits(model), logits(unfused(model)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MIXERS)
def test_no_error_builds_up_in_a_state_that_hardly_decays(name):
    model = build(name, EXACT)
    for key, rate in model.named_parameters():
        if key.endswith("A_log"):
            rate.data.fill_(-8)
    job = Loop(model).reply(TEXT, 1, logprobs=0, scores_prompt=True)
    ids = torch.tensor([TEXT])
    expected = logits(unfused(model), ids)[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    ours = torch.tensor([score.logprob for score in job.prompt_scores])
    torch.testing.assert_close(ours, expected[:, 0], rtol=0, atol=2e-3)
