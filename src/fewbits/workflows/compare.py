"""Comparing several ways of quantizing one model by size, loss and speed."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fewbits.checkpoints.embedding import gives_embeddings, read_pipeline
from fewbits.checkpoints.sources import is_gguf
from fewbits.errors import InputError
from fewbits.evaluation.accuracy import Accuracy
from fewbits.evaluation.loss import LossEvaluator, weight_report
from fewbits.evaluation.loss_attribution import Change, Layer, changed_positions, lossy_layers
from fewbits.evaluation.pooling import transformer_of
from fewbits.evaluation.report import Report
from fewbits.evaluation.size_breakdown import element_count, held_bytes
from fewbits.evaluation.throughput import TimedRun
from fewbits.execution.batches import subsample
from fewbits.execution.multimodal import by_kind
from fewbits.execution.run_context import RunContext
from fewbits.inference.kv_cache import set_cache_format
from fewbits.inference.runners import describe_generation
from fewbits.kernels.base.memory import release_free_memory
from fewbits.models import load
from fewbits.models.export.fitting import use_runtime_arithmetic
from fewbits.models.stored import opened
from fewbits.modules.carried import pack_carried
from fewbits.modules.meta_model import skeleton
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.packing import needs_calibration
from fewbits.quantization.sensitivity import Sample, measure_sensitivity
from fewbits.quantization.statistics import Calibration
from fewbits.quantization.unmeasured import at_risk, with_safe_format
from fewbits.utils.limits import memory_limit
from fewbits.workflows.exam import Exam
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.targets import TARGETS

_AUDIO = re.compile(r"model\.(audio_tower|embed_audio)\.")
_SENSITIVITY_TOKENS = 2048
# Differences smaller than these decide nothing. Timing is the noisiest.
_SAME_SIZE, _SAME_LOSS, _SAME_SPEED = 1.01, 1.05, 1.2
_NO_LOSS = 1e-5
Candidates = dict[str, Recipe | str]  # recipes and paths of saved models, by the user's names


def named_loss(report: Report) -> tuple[str, float]:
    """Returns the figure that says most of what this kind of model lost, with its name."""
    figures = {
        "1 - cosine": None if report.cosine is None else 1 - report.cosine,
        "Score error": report.score_error,
        "KL on text or on images, whichever is higher, nats": (
            None if report.image_kl is None else max(report.image_kl, report.kl or 0)
        ),
        "KL from the original, nats": report.kl,
        "Output error": report.output_error,
        "Weight error": report.weight_error,
    }
    return next((name, value) for name, value in figures.items() if value is not None)


@dataclass(frozen=True)
class Row:
    name: str
    bytes: int
    bits_per_weight: float
    report: Report
    run: TimedRun
    path: str
    layers: list[Layer] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    beaten_by: str | None = None
    tasks: list[Accuracy] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return named_loss(self.report)[1]

    @property
    def speed(self) -> float | None:
        return self.run.tokens_per_second or self.run.batches_per_second


@dataclass(frozen=True)
class Comparison:
    source_model: SourceModel
    rows: list[Row]
    too_large: list[str]  # the candidates that would not fit in memory
    threads: int
    has_recipes: bool  # whether any row was quantized here, and so by its method


def compare(
    source_model: SourceModel,
    candidates: Candidates,
    in_detail: bool,
    run_context: RunContext,
    exam: Exam | None = None,
) -> Comparison:
    """Quantizes or loads each candidate in turn, and measures it against the original.

    in_detail: Also finds the layers that lose most and the positions that change most.
    """
    file_sizes = {name: _check(source_model, name, each) for name, each in candidates.items()}
    too_large = [name for name, each in candidates.items() if not _fits(source_model, each)]
    candidates = {name: each for name, each in candidates.items() if name not in too_large}
    if not candidates:
        raise InputError("none of these would fit in memory; name some narrower formats")
    trial, original = source_model.throughput_test(), source_model.open()
    recipes = [each for each in candidates.values() if isinstance(each, Recipe)]
    batches, calibration = source_model.evaluation(original, run_context), None
    if any(needs_calibration(original, recipe, source_model.method) for recipe in recipes):
        calibration, _ = source_model.calibration(original, run_context)
    if calibration and source_model.method == "search":
        calibration.importance  # noqa: B018 (It is computed here, under its own progress bar.)
    samples: dict[str, Sample] | None = None
    if in_detail and batches:
        text, images = by_kind(batches)
        some = subsample(text, _SENSITIVITY_TOKENS, 0) + images
        samples = measure_sensitivity(Calibration(original, some, run_context), False).samples

    quiet, rows = RunContext(ranks=run_context.ranks), list[Row]()
    unrun = source_model.never_run(original)

    def model_of(source: Recipe | str) -> Any:
        if not isinstance(source, Recipe):
            return load_candidate(source, source_model.device)
        recipe = with_safe_format(source, at_risk(unrun, source), original.parameter_refs)
        model, _ = source_model.quantized(original, recipe, calibration, quiet)
        pack_carried(model, recipe)
        return model

    exam = exam if run_context.ranks.is_first else None
    reference = exam.answers_of_original(lambda: original, run_context.track) if exam else None
    with TemporaryDirectory(prefix="fewbits-") as scratch:
        evaluator = LossEvaluator(original, batches, quiet, Path(scratch), source_model.task)
        track = quiet.track if exam else run_context.track  # Two bars would draw over each other.
        for name, source in track([*candidates.items()], "Comparing"):
            model = model_of(source)
            scores = evaluator.score(model) if batches else None
            size = file_sizes[name] or held_bytes(model)
            row = Row(
                name,
                size,
                8 * size / element_count(model),
                scores.report() if scores else weight_report(model, original),
                trial.run(model) if run_context.ranks.is_first else TimedRun(),
                describe_generation(model),
            )
            if in_detail and row.loss > _NO_LOSS:
                changes = changed_positions(batches, source_model.decode, scores) if scores else []
                row = replace(row, layers=lossy_layers(model, original, samples), changes=changes)
            if exam:
                label = f"Row {len(rows) + 1} of {len(candidates)}"
                answers = exam.answers(model, run_context.track, label)
                row = replace(row, tasks=exam.accuracies(answers, reference))
            rows.append(row)
            del model
            release_free_memory()
    threads = torch.get_num_threads()
    return Comparison(source_model, mark_beaten(rows), too_large, threads, bool(recipes))


def load_candidate(source: str, device: torch.device) -> Any:
    """Loads a saved model so that it computes as it would in the program that it was made for."""
    model = load.load_as_stored(source, device)
    if is_gguf(source):
        use_runtime_arithmetic(TARGETS["gguf"], model)
        set_cache_format(model, None)
    return model


def _check(source_model: SourceModel, name: str, source: Recipe | str) -> int | None:
    """Raises if a candidate does not suit the model. Returns a foreign checkpoint's size.

    Its size in memory would mislead, since fewbits widens some foreign scales.
    """

    def shapes(model: Any) -> dict[str, object]:
        run = transformer_of(model) if gives_embeddings(source_model.skeleton) else model
        every = run.named_parameters(remove_duplicate=False)
        # No input runs an audio tower, which a GGUF leaves out.
        return {name: p.shape for name, p in every if not _AUDIO.match(name)}

    if isinstance(source, Recipe):
        try:
            check_recipe(source_model.skeleton, source, source_model.method)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        return None
    config = load.load_config(source)
    read_pipeline(source)  # This raises if fewbits cannot apply one of its modules.
    if shapes(skeleton(config)) != shapes(source_model.skeleton):
        raise InputError(f"{name} has other layers than {source_model.source}")
    with opened(source, config) as stored:
        sizes = [tensor.bytes for tensor in stored.listing.tensors]
    return sum(sizes) if load.is_foreign(config) else None


def _fits(source_model: SourceModel, source: Recipe | str) -> bool:
    """Tells whether the candidate would leave enough memory to evaluate it."""
    if not isinstance(source, Recipe) or source_model.device.type != "cpu":
        return True
    bits = 0
    for ref in parameter_refs(source_model.skeleton):
        format = ref.format_in(source)
        bits += ref.parameter.numel() * (format.dtype.storage_bits if format else 32)
    return bits / 8 < 0.7 * memory_limit()


def mark_beaten(rows: list[Row]) -> list[Row]:
    """Marks each row that another one equals in size, loss and speed, and beats in one of them."""

    def leads(a: Row, b: Row) -> bool:
        is_faster = a.speed and b.speed and a.speed > _SAME_SPEED * b.speed
        is_closer = _SAME_LOSS * a.loss + _NO_LOSS < b.loss
        return bool(_SAME_SIZE * a.bytes < b.bytes or is_closer or is_faster)

    def winner(row: Row) -> str | None:
        better = [other for other in rows if leads(other, row) and not leads(row, other)]
        return min(better, key=lambda other: (other.bytes, other.loss)).name if better else None

    return [replace(row, beaten_by=winner(row)) for row in rows]
