"""A model's own head and Gemma 4's assistant: their guesses, and that they change no reply."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import DECODERS, EXACT, quantized, unfused
from passes import Loop, recorded_passes
from predicting import (
    NAMES,
    gemma4_assistant,
    head_states,
    model_and_head,
    save_with_head,
    stored_tensors,
)
from tiny import byte_tokenizer, tiny_model, token_ids

import fewbits as fb
from fewbits.errors import InputError
from fewbits.inference.fusion import predictors
from fewbits.inference.runners import graph_runner
from fewbits.models.export.target import Output
from fewbits.modules.carried import carried_of
from fewbits.runtime import drafts
from fewbits.runtime.draft_length import PassTime
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.prediction import PredictingRunner
from fewbits.runtime.runner import Chunk
from fewbits.runtime.store import Store
from fewbits.workflows.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("error:.*(is not used|through transformers)")
TEXT = token_ids(300).tolist()


@pytest.fixture
def eager():
    """Makes the number of guesses independent of measured times."""
    with (
        mock.patch.object(
            PassTime, "record", lambda self, *_: vars(self).update(one_row=1e9, row_cost=0.01)
        ),
        mock.patch.object(drafts.DraftModel, "_is_due", return_value=True),
        mock.patch.object(drafts.Guesses, "look_up", return_value=[]),
    ):
        yield


def loaded(folder, model, head, recipe=EXACT):
    """Returns the model after it was quantized, saved and loaded. The head is rounded to match."""
    save_with_head(folder / "float", model, head)
    fb.save_model(
        fb.quantize_model(fb.load_model(folder / "float"), recipe, "nearest"), folder / "q"
    )
    model = fb.load_model(folder / "q")
    for name, values in stored_tensors(model, head).items():
        values.copy_(carried_of(model)[name].float() + 0)
    return model


def guessed(runner, tokens, count, cuts=(100, 3)):
    """Returns the logits of some guesses in turn, after a prompt, some guesses and a last token."""
    store, sequence = Store(runner), CachedSequence(tokens, len(tokens) - 3)
    store.open(sequence, 0)
    for end, wrong in (cuts[0], 0), (len(tokens) - 3, 0), (len(tokens) - 1, cuts[1]):
        new = [*tokens[sequence.computed : end], *[9] * wrong]
        store.reserve(sequence, len(new))
        wanted = len(new) if wrong else 0
        runner.run([Chunk(sequence, new, wanted, bool(wrong), wrong)], store.places)
        store.commit(sequence, end)
    guesses, hidden, found = [], runner.hidden_before(sequence), []
    for _ in range(count):
        store.reserve(sequence, len(guesses) + 1)
        (logits,), listed, (hidden,) = runner.guess([(sequence, guesses, hidden)], store.places)
        guesses.append(int(logits.argmax() if listed is None else listed[logits.argmax()]))
        found.append(logits.copy())
    return guesses, torch.from_numpy(np.stack(found))


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_guesses_are_those_of_transformers_head(name, tmp_path, monkeypatch):
    model, head = model_and_head(name)
    model, ids = loaded(tmp_path, model, head), torch.tensor([TEXT[:192]])
    plain, expected = unfused(model), []
    hidden = plain.model(ids[:, :-1]).last_hidden_state
    for _ in range(3):
        state = head_states(plain, head, ids, hidden)[:, -1:]
        expected.append(plain.lm_head(state)[0, 0])
        ids, hidden = (
            F.pad(ids, (0, 1), value=int(expected[-1].argmax())),
            torch.cat([hidden, state], 1),
        )
    for _ in range(2):
        guesses, logits = guessed(graph_runner(model, "mtp"), TEXT[:192], 3)
        assert guesses == ids[0, 192:].tolist()
        torch.testing.assert_close(logits, torch.stack(expected), rtol=1e-3, atol=1e-3)
        monkeypatch.setenv("FEWBITS_ISA", "reference")


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_the_head_is_the_default_draft_and_changes_no_reply(name, tmp_path, eager):
    model = loaded(tmp_path, *model_and_head(name), fb.Recipe())
    prompts, settings = [TEXT[:90], [*TEXT[:90], 1, 2], TEXT[100:290]], {"logprobs": 1}
    loop = Loop(model, "auto")
    with recorded_passes() as passes:
        jobs = [loop.submit(prompt, 20, **settings) for prompt in prompts]
        loop.finish()
    assert max(map(max, passes)) > 1
    assert [x.scores for x in jobs] == [
        Loop(model).reply(x, 20, **settings).scores for x in prompts
    ]
    with recorded_passes() as passes:
        ids = fb.generate(model, prompts[0], 20, min_new_tokens=20)
    assert max(map(max, passes)) > 1
    assert ids[0, 90:].tolist() == jobs[0].ids


@pytest.fixture(scope="module")
def trained():
    """A model and its head that have learned to go round a cycle of the tokens."""
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "initializer_range": 0.02}
    model, head = model_and_head("qwen3_5", **sizes)
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 1e-2)
    with torch.enable_grad():
        for _ in range(50):
            ids = (torch.randint(64, (8, 1), generator=generator) + 5 * torch.arange(18)) % 64
            hidden = model.model(ids[:, :-2], use_cache=False).last_hidden_state
            both = hidden, head_states(model, head, ids[:, :-1], hidden)
            labels = torch.cat([ids[:, 1:-1], ids[:, 2:]])
            F.cross_entropy(model.lm_head(torch.cat(both)).mT, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, head


@pytest.mark.parametrize("has_shortlist", [False, True])
def test_a_trained_heads_guesses_are_accepted(trained, tmp_path, eager, monkeypatch, has_shortlist):
    if has_shortlist:
        monkeypatch.setattr(predictors, "_COMMONEST", 64)
        monkeypatch.setattr(predictors, "_LAST", 32)
    model = loaded(tmp_path, *copy.deepcopy(trained), fb.Recipe())
    with recorded_passes() as passes:
        job = Loop(model, "mtp").reply([0, 5, 10], 40)
    assert job.ids == [5 * index % 64 for index in range(3, 43)]
    assert len(passes) <= 22  # It was not trained on its own states, so later guesses may fail.
    widths = [guessed(graph_runner(model, "mtp"), [x] * 20, 1, (9, 1))[1].shape[1] for x in (3, 99)]
    assert widths == [96 if has_shortlist else 258, 258]


def test_a_head_that_comes_back_from_gguf_guesses_too(trained, tmp_path, eager):
    model = loaded(tmp_path, *copy.deepcopy(trained), fb.Recipe())
    output = Output(tmp_path / "model.gguf", False, byte_tokenizer())
    TARGETS["gguf"].write(model, output)
    with recorded_passes() as passes:
        job = Loop(fb.load_model(output.path, compute="auto"), "auto").reply([0, 5, 10], 40)
    assert job.ids == [5 * index % 64 for index in range(3, 43)]
    assert len(passes) <= 22


def test_a_model_without_a_head_says_so():
    model = quantized()
    with pytest.raises(InputError, match="no whole prediction head"):
        fb.generate(model, [1, 2], 2, draft="MTP")
    assert not isinstance(graph_runner(model, "auto"), PredictingRunner)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("clusters", [0, 6])
@pytest.mark.parametrize("shared", [0, 2])
@torch.no_grad()
def test_an_assistants_guesses_are_transformers(is_quantized, clusters, shared, eager):
    kind, changes = DECODERS["gemma4"]
    model = quantized(kind, **changes | {"num_kv_shared_layers": shared, "sliding_window": 200})
    settings = {"num_centroids": clusters or 1, "centroid_intermediate_top_k": 2}
    assistant = gemma4_assistant(model, use_ordered_embeddings=bool(clusters), **settings)
    if is_quantized:
        fb.quantize_model(assistant, EXACT, "nearest")
    ids, plain = torch.tensor([TEXT[:120]]), unfused(model)
    out = plain.model(ids[:, :-1], return_shared_kv_states=True)
    token, hidden, expected = ids[:, -1:], out.last_hidden_state[:, -1:], []
    for _ in range(3):
        step = unfused(assistant)(
            inputs_embeds=torch.cat([plain.model.embed_tokens(token), hidden], -1),
            position_ids=torch.tensor([[119]]),
            shared_kv_states=out.shared_kv_states,
        )
        token, hidden = step.logits.argmax(-1), step.last_hidden_state
        expected.append(step.logits[0, 0])
    _, logits = guessed(graph_runner(model, assistant), TEXT[:120], 3)
    # The rows of a clustered head are held in 8 bits.
    torch.testing.assert_close(
        logits, torch.stack(expected), rtol=1e-3, atol=0.02 if clusters else 1e-3
    )
    with recorded_passes() as passes:
        job = Loop(model, assistant).reply(TEXT[:90], 20)
    assert max(map(max, passes)) > 1
    assert job.ids == Loop(model).reply(TEXT[:90], 20).ids


def test_an_assistant_for_another_model_is_refused():
    kind, changes = DECODERS["gemma4"]
    assistant = gemma4_assistant(quantized(kind, **changes))
    for other, cause in (
        ({"hidden_size": 96}, "another width"),
        ({"head_dim": 32}, "heads or windows"),
    ):
        with pytest.raises(InputError, match=cause):
            fb.generate(quantized(kind, **changes | other), [1, 2], 2, draft=assistant)


@pytest.mark.parametrize("name", ["gemma4", "gemma4 unified"])
def test_an_assistant_drafts_for_the_command_and_does_not_run_alone(run, name):
    kind, changes = DECODERS[name]
    (assistant := gemma4_assistant(tiny_model(kind, **changes))).save_pretrained("assistant")
    fb.save_model(quantized(kind, **changes), "gemma")
    for folder in "gemma", "assistant":
        byte_tokenizer().save_pretrained(folder)
    command = "generate", "gemma", "Hello", "--max-new-tokens", 8, "--draft"
    plain, drafted = run(*command, "none"), run(*command, "assistant")
    assert plain[0] == 0, plain
    assert drafted[:2] == plain[:2], drafted
    assert run("convert", "assistant", "--to", "gguf", "-o", "assistant.gguf")[0] == 0
    assert run(*command, "assistant.gguf")[:2] == plain[:2]
    for command in ("quantize", "assistant", "-o", "out"), ("generate", "assistant", "Hello"):
        status, _, err = run(*command)
        assert status != 0
        assert "cannot run alone" in " ".join(err.split())
    assert isinstance(fb.quantize_model(assistant).pre_projection.weight, fb.Tensor)
