"""Streaming, resuming and sharing work among ranks all give the plain result."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import under_two_ranks
from tiny import byte_tokenizer, tiny_model, token_ids

import fewbits as fb
from fewbits.evaluation.loss import LossEvaluator
from fewbits.evaluation.teacher_outputs import TeacherOutputs
from fewbits.execution.run_context import RunContext
from fewbits.models import load
from fewbits.models.streaming import StreamedFloatModel
from fewbits.quantization import gptq_layer


def same_weights(first, second):
    a, b = (load_file(f"{folder}/model.safetensors") for folder in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def streamed(folder):
    return StreamedFloatModel(str(folder), load.load_config(folder), torch.device("cpu"))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:calibration never reached")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", ()),
        ("llama", ("--bits", 6)),
        ("qwen2", ("--method", "search")),
        ("gpt2", ()),
        ("mixtral", ()),
    ],
)
def test_streaming_from_shards_changes_nothing(quantize, tmp_path, kind, options):
    tiny_model(kind).bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    byte_tokenizer().save_pretrained(tmp_path / "shards")
    whole, by_block = (
        quantize("--json", flag, *options, source="shards", output=name)
        for flag, name in (("--no-stream", "whole"), ("--stream", "by_block"))
    )
    assert same_weights("whole", "by_block")
    assert by_block["kl"] == pytest.approx(whole["kl"], rel=1e-5)
    assert whole["original"]["tokens_per_second"]
    assert by_block["streamed"]
    assert by_block["original"]["tokens_per_second"] is None


def test_only_one_block_is_held_at_a_time(tiny_folder):
    original, held = streamed(tiny_folder), []
    for block in original.blocks:
        block.register_forward_hook(
            lambda *_: held.append([not b.mlp.up_proj.weight.is_meta for b in original.blocks])
        )
    LossEvaluator(original, [*token_ids(3, 16).split(1)], RunContext()).score(
        fb.load_model(tiny_folder)
    )
    assert held == 3 * [[True, False]] + 3 * [[False, True]]


def test_hidden_states_are_kept_in_chunks_and_logits_never(tiny_folder, tmp_path):
    ids = token_ids(70, 128)
    reference = TeacherOutputs(streamed(tiny_folder), [*ids.split(1)], tmp_path)
    first, again = (torch.cat([output.logits for output in reference]) for _ in range(2))
    assert torch.equal(first, again)
    torch.testing.assert_close(first, fb.load_model(tiny_folder)(ids).logits, atol=1e-4, rtol=0)
    sizes = [file.stat().st_size for file in tmp_path.iterdir()]
    assert len(sizes) == 3
    assert sum(sizes) < 1.05 * ids.numel() * 64 * 4


def test_a_missing_tensor_is_named(run, tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model/model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})
    status, _, err = run("quantize", "model", "-o", "out", "--stream")
    assert (status, err.count("\n")) == (1, 1)
    assert "lacks its tensor model.layers.1.mlp.up_proj.weight" in err


@pytest.fixture
def interrupted(quantize, monkeypatch, tmp_path):
    """Stops a run within its second block. The result lists the weights rounded since."""
    rounded, real = [], gptq_layer.quantize_with_feedback

    def counted(weight, *others):
        rounded.append(weight.shape)
        if rounded[0] is None and len(rounded) == 11:
            raise KeyboardInterrupt
        return real(weight, *others)

    monkeypatch.setattr(gptq_layer, "quantize_with_feedback", counted)
    rounded.append(None)
    with pytest.raises(AssertionError):
        quantize()
    assert not (tmp_path / "out").exists()
    rounded.clear()
    return rounded


def test_an_interrupted_run_resumes_from_its_last_block(quantize, interrupted, tmp_path):
    quantize()
    weights = [x for x in fb.load_model("out").parameters() if x.ndim == 2]
    later = *weights[8:], weights[0]  # the second block and the tied head
    counted = [x for x in later if x.format.is_scaled and not x.format.has_trellis]
    assert len(interrupted) == len(counted) >= 5
    quantize(output="unbroken")
    assert same_weights("out", "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "unbroken"]


def test_unfinished_work_with_other_options_is_not_used(quantize, interrupted):
    quantize("--weights", "nf4")
    assert len(interrupted) == 14 + 1


@pytest.mark.exhaustive
def test_two_ranks_run_the_command_as_one_does(quantize, tiny_folder, tmp_path):
    options = "--json", "--bits", 6, "--context", 40
    alone = quantize(*options, output="alone")
    short = "--max-tokens", 200, "--calibration-tokens", 1024
    command = "-m", "fewbits", "quantize", tiny_folder, "-o", "shared", *short, *options
    shared = json.loads(under_two_ranks(*command))
    assert (shared["recipe"], shared["tokens"]) == (alone["recipe"], alone["tokens"])
    assert shared["kl"] == pytest.approx(alone["kl"], rel=0.05)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "shared"]


@pytest.mark.exhaustive
def test_the_commands_process_group_is_gone_before_python_shuts_down(tmp_path):
    """A worker of a group that is still alive then may abort the process."""
    script = """if True:
        import sys, torch.distributed as dist
        from fewbits.execution.distributed import under_torchrun
        with under_torchrun():
            import torch.distributed.nn
            group = dist.group.WORLD
        sys.stdout.write(f"references: {sys.getrefcount(group) - 2};")
    """
    (tmp_path / "script.py").write_text(script)
    assert under_two_ranks(tmp_path / "script.py").count("references: 0;") == 2


@pytest.mark.slow
def test_two_ranks_share_the_samples_of_library_calls(tmp_path):
    script = f"""if True:
        import sys, torch, torch.distributed as dist, fewbits as fb
        sys.path.insert(0, {str(Path(__file__).parents[1] / "helpers")!r})
        from tiny import tiny_model, token_ids
        import torch.distributed.nn  # Imported later, it would keep the group alive.
        dist.init_process_group("gloo")
        guide, ids = token_ids(12, 64).split([9, 3])
        # An expert's rows are summed in float32, so their order breaks some ties between scales.
        for kind, difference in ("llama", 0.02), ("mixtral", 0.15):
            reference, seen = tiny_model(kind), []
            reference.register_forward_hook(lambda *_: seen.append(1))
            shared, alone = (
                fb.quantize_model(tiny_model(kind), calibration=guide, distributed=flag)
                for flag in (True, False)
            )
            report = fb.evaluate(shared, reference, ids)
            assert len(seen) == 2 - dist.get_rank(), kind
            assert report == fb.evaluate(shared, reference, ids, distributed=False), kind
            assert fb.evaluate(shared, alone, ids).kl < difference * report.kl, kind
            try:
                fb.evaluate(shared, reference, ids + dist.get_rank())
            except ValueError as error:
                print(error)
        # One rank gets no batch, and o_proj is not square.
        shared, alone = (
            fb.quantize_model(tiny_model(head_dim=32), calibration=guide[:1], distributed=flag)
            for flag in (True, False)
        )
        torch.testing.assert_close(shared(ids).logits, alone(ids).logits)
        dist.destroy_process_group()
    """
    (tmp_path / "script.py").write_text(script)
    # Each rank prints the error for each model.
    assert under_two_ranks(tmp_path / "script.py").count("different inputs") == 4
