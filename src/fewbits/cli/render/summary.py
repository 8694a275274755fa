"""What `fewbits quantize` prints: one screen, or one JSON document."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fewbits.cli.render import accuracy
from fewbits.cli.render.roles import roles_table
from fewbits.cli.render.terminal import printable, table
from fewbits.evaluation.report import Report, abridged
from fewbits.evaluation.throughput import QUESTION, TimedRun
from fewbits.numeric.budgets import format_size
from fewbits.workflows.outcome import Outcome
from fewbits.workflows.source_model import SourceModel

_SPEEDS = (
    ("Decode, tokens/s", "at writing a reply", "tokens_per_second"),
    ("Prefill, tokens/s", "at reading a prompt", "prompt_tokens_per_second"),
    ("Forward, batches/s", "on a batch of inputs", "batches_per_second"),
)


class _Speed(NamedTuple):
    label: str
    work: str
    after: float
    before: float  # the original's best, or 0 if it was not timed
    dtype: str  # in which the original reached that


class Figure(NamedTuple):
    label: str
    quantized: str
    remark: str = ""
    original: str = ""


def report_figures(report: Report) -> dict[str, object]:
    return {name: None if value == math.inf else value for name, value in asdict(report).items()}


def measured_on(report: Report, source_model: SourceModel, text_name: str | None) -> str:
    """Says how much data the loss was measured on. No `text_name` means fewbits' own."""
    if source_model.takes_pairs and report.inputs:
        source = f" from {text_name}" if text_name else ", which are built in"
        return f"{report.inputs:,} pairs of a query and a passage{source}"
    count, is_held_out = len(source_model.images.evaluation), source_model.images.is_held_out
    images = f"{count} image{'s' * (count > 1)}" + " held out from calibration" * is_held_out
    if count and not source_model.is_causal:
        return images + f" and {text_name}" * (len(source_model.batches) > count)
    text_name = None if source_model.has_built_in_text else text_name
    data = text_name or f"the built-in {'pairs' if source_model.takes_pairs else 'text'}"
    data = f"{report.tokens:,} {'tokens' if report.perplexity else 'positions'} of {data}"
    return data + f", and {report.image_tokens:,} of replies about {images}" * bool(count)


def image_hint(source_model: SourceModel) -> str:
    """Says how to have a vision tower calibrated and measured, if there is one and it was not."""
    images = source_model.images
    if not source_model.is_causal or not getattr(source_model.config, "vision_config", None):
        return ""
    if not images.calibration:
        return " To calibrate and measure the vision tower, give --calibration a folder of images."
    return "" if images.evaluation else " To measure the vision tower, give --images."


def cosine_mean(source_model: SourceModel) -> str:
    """Says what an embedding model's cosine was measured on."""
    if not (sentences := len(source_model.task.sentences)):
        return "It is the mean over the inputs."
    return f"It is the mean over {sentences:,} sentences, or over long passages if that is lower."


def as_document(outcome: Outcome) -> dict[str, object]:
    return {
        "model": outcome.source_model.source,
        "output": str(outcome.output),
        "kind": outcome.kind,
        "size": outcome.size or None,
        "method": outcome.method,
        "calibration_tokens": outcome.calibration_tokens,
        "distillation": outcome.distilled and outcome.distilled._asdict(),
        "calibration_images": len(outcome.source_model.images.calibration),
        "evaluation_images": len(outcome.source_model.images.evaluation),
        "recipe": outcome.recipe.to_dict(),
        "bytes": outcome.bytes,
        "original_bytes": outcome.original_bytes,
        "bits_per_weight": outcome.bits_per_weight,
        **report_figures(outcome.report),
        "reading": outcome.report.reading,
        "roles": [vars(entry) | {"format": str(entry.format)} for entry in outcome.packed],
        "path": outcome.path,
        "kv_cache": str(outcome.cache_formats or outcome.recipe.activations),
        "wide": [vars(entry) for entry in outcome.wide],
        "at_8_bits": outcome.at_8_bits,
        "carried": outcome.carried,
        "kept": [entry._asdict() for entry in outcome.kept],
        "streamed": outcome.is_streamed,
        "original": vars(outcome.before.get("float32", TimedRun())),
        "original_bfloat16": vars(outcome.before.get("bfloat16", TimedRun())),
        "original_float16": vars(outcome.before.get("float16", TimedRun())),
        "untimed": outcome.untimed,
        "quantized": vars(outcome.after),
        "tasks": [*map(accuracy.as_document, outcome.tasks)],
    }


def as_screen(outcome: Outcome, text_name: str | None, default_note: str | None) -> RenderableType:
    title = Text(printable(f"{outcome.source_model.source} → {outcome.output}"), style="bold")
    hint = f"Try it: fewbits generate {shlex.quote(str(outcome.output))} {shlex.quote(QUESTION)}"
    if outcome.prompt is None:
        hint = f"Load it in Python: fewbits.load_model({str(outcome.output)!r})"
    details = roles_table(outcome), _comparison(outcome), _notes(outcome, default_note)
    parts = title, _opening(outcome, text_name), *details
    spaced = (line for part in parts for line in (part, ""))
    return Group(*spaced, Text(printable(hint), overflow="fold"))


def _speeds(outcome: Outcome) -> Iterator[_Speed]:
    for label, work, field in _SPEEDS:
        if after := getattr(outcome.after, field):
            each = ((getattr(run, field) or 0, dtype) for dtype, run in outcome.before.items())
            yield _Speed(label, work, after, *max(each, default=(0, "")))


def _times(ratio: float, more: str, less: str) -> str:
    return f"{ratio:.2f}x {more}" if ratio >= 1 else f"{1 / ratio:.2f}x {less}"


def _speed_in_words(outcome: Outcome) -> str:
    speeds = [*_speeds(outcome)]
    timed = [each for each in speeds if each.before]
    if not speeds:
        return "Not timed, since there are no inputs to run."
    if not timed:
        why = f", since {outcome.untimed}" * bool(outcome.untimed)
        unit = "tokens" if outcome.prompt else "batches"
        return f"{_rate(speeds[0].after)} {unit} a second. The original was not timed{why}."
    gains = (f"{_times(x.after / x.before, 'faster', 'slower')} {x.work}" for x in timed)
    sentence = f"{', and '.join(gains)}{', in fewbits' * (outcome.kind != 'fewbits')}."
    if outcome.kind == "fewbits" and not any(each.after > each.before for each in timed):
        return f"{sentence} The result is no faster here; `fewbits compare` times other formats."
    return sentence


def _opening(outcome: Outcome, text_name: str | None) -> Table:
    """Says how much smaller the model is, how much faster, and what it lost."""
    rows, report = _labelled(), outcome.report
    rows.add_row(
        "Size",
        f"{_times(outcome.original_bytes / outcome.bytes, 'smaller', 'larger')}: from "
        f"{format_size(outcome.original_bytes)} to {format_size(outcome.bytes)}, at "
        f"{outcome.bits_per_weight:.2f} bits per weight.",
    )
    rows.add_row("Speed", printable(_speed_in_words(outcome)))
    measured = f"Measured on {measured_on(report, outcome.source_model, text_name)}."
    advice = measured if report.tokens else "See --inputs and --images."
    rows.add_row("Loss", printable(f"{report.reading} {advice}"))
    for index, result in enumerate(outcome.tasks):
        rows.add_row("" if index else "Answers", printable(accuracy.in_words(result)))
    if outcome.task_failure:
        rows.add_row("Answers", _unfinished_tasks(outcome))
    return rows


def figures(outcome: Outcome) -> Iterator[Figure]:
    """Yields the speeds and the losses that apply to this kind of model."""
    report = outcome.report
    for label, _, after, before, dtype in _speeds(outcome):
        if before:
            speed = f"{after / before:.2f}x the original in {dtype}"
            yield Figure(label, _rate(after), speed, _rate(before))
        else:
            remark = "a streamed original is timed only on decode" * bool(outcome.before)
            yield Figure(label, _rate(after), remark, "-")
    if report.perplexity and (original := report.reference_perplexity):
        change = f"{report.perplexity / original - 1:+.1%}"
        yield Figure("Perplexity", f"{report.perplexity:.2f}", change, f"{original:.2f}")
    if report.kl is not None:
        error = f"± {report.kl_standard_error:.4f} standard error"
        yield Figure("KL, nats", f"{report.kl:.4f}", error)
        yield Figure("Top-1 agreement", f"{report.top1:.1%}")
    if report.image_kl is not None:
        error = f"± {report.image_kl_standard_error:.4f} standard error"
        yield Figure("KL on images, nats", f"{report.image_kl:.4f}", error)
        yield Figure("Top-1 on images", f"{report.image_top1:.1%}")
    if (share := report.tower_error) is not None:
        yield Figure("Tower error", f"{share:.2%}", "of the norm of the original's image vectors")
    if report.cosine is not None:
        yield Figure("Cosine", f"{report.cosine:.4f}", f"of embeddings, {report.pooling} pooling")
    if report.score_error is not None:
        spread = f"; their spread is {report.score_spread:.3g}" if report.score_spread else ""
        yield Figure("Score error", f"{report.score_error:.3g}", f"root mean square{spread}")
    if report.order is not None:
        remark = "of any two scores" + " for a query" * outcome.source_model.takes_pairs
        yield Figure("Same order", f"{report.order:.1%}", remark)
    if (share := report.same_best) is not None:
        yield Figure("Same best", f"{share:.1%}", "of the queries keep their best passage")
    for label, share, whole in (
        ("Output error", report.output_error, "outputs"),
        ("Weight error", report.weight_error, "weights"),
    ):
        if share is not None and not report.perplexity:
            yield Figure(label, f"{share:.2%}", f"of the norm of the original's {whole}")


def _comparison(outcome: Outcome) -> Table:
    rows = table("", "Original", "Quantized", "", right=(1, 2))
    for label, quantized, remark, original in figures(outcome):
        rows.add_row(label, original, quantized, remark)
    return rows


def sizes_table(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """Returns a row of headers, one for the original, and one for each model."""
    first = outcomes[0]
    each = [{x.label: x for x in figures(outcome)} for outcome in outcomes]
    labels = [*dict.fromkeys(label for own in each for label in own)]
    originals = {x.label: x.original.replace("-", "") for own in each for x in own.values()}
    rows = [
        ["", "Size", "Bits per weight", *labels],
        ["Original", format_size(first.original_bytes), "", *map(originals.__getitem__, labels)],
    ]
    for outcome, own in zip(outcomes, each, strict=True):
        sizes = format_size(outcome.bytes), f"{outcome.bits_per_weight:.2f}"
        cells = (own[label].quantized if label in own else "" for label in labels)
        rows.append([outcome.size or "Quantized", *sizes, *cells])
    return rows


def sizes_screen(outcomes: Sequence[Outcome], text_name: str | None) -> RenderableType:
    """Does what `as_screen` does, for several sizes."""
    first, (headers, *cells) = outcomes[0], sizes_table(outcomes)
    rows, notes = table(*headers, right=(*range(1, len(headers)),)), _labelled()
    for row in cells:
        rows.add_row(*row)
    for each in outcomes:
        words = f"{each.output}. {each.report.reading}", *map(accuracy.in_words, each.tasks)
        notes.add_row(each.size, printable(" ".join(words)))
    if first.report.tokens:
        notes.add_row(
            "Measured on", printable(measured_on(first.report, first.source_model, text_name))
        )
    if first.untimed:
        notes.add_row("Timing", printable(f"The original was not timed, since {first.untimed}."))
    if first.task_failure:
        notes.add_row("Answers", _unfinished_tasks(first))
    if first.kind != "fewbits":
        notes.add_row("Saved as", f"{first.kind}. {where_measured(first)}")
    title = printable(f"{first.source_model.source} → {first.output.parent}")
    return Group(Text(title, style="bold"), "", rows, "", notes, "")


def where_measured(outcome: Outcome) -> str:
    """Says how far the figures hold for another runtime."""
    if outcome.kind == "gguf" and outcome.has_runtime_arithmetic:
        return "The loss predicts llama.cpp's. The speed was measured in fewbits"
    return "Loss and speed were measured in fewbits, and will differ elsewhere"


def kernels_in_words(outcome: Outcome) -> str:
    kernels = dict.fromkeys(entry.kernel for entry in outcome.packed if entry.kernel)
    return f"{'; '.join(kernels) or 'torch'}; {outcome.path}; threads: {outcome.threads}"


def _unfinished_tasks(outcome: Outcome) -> str:
    again = shlex.join(["fewbits", "compare", outcome.source_model.source, str(outcome.output)])
    remedy = f"The model is saved, and `{again}` takes the same --tasks."
    return printable(f"The tasks did not finish. {remedy}")


def _rate(per_second: float) -> str:
    return f"{per_second:.{2 if per_second < 10 else 1}f}"


def _labelled() -> Table:
    rows = table("", "")
    rows.columns[0].style, rows.columns[0].no_wrap = "bold", True
    return rows


def _notes(outcome: Outcome, default_note: str | None) -> Table:
    rows, report = _labelled(), outcome.report
    if outcome.at_8_bits:
        rows.add_row(
            "At 8 bits",
            f"{printable(abridged(outcome.at_8_bits))}, which the calibration or the measurement "
            "never ran; an override in --recipe sets another format."
            + image_hint(outcome.source_model),
        )
    if outcome.carried:
        rows.add_row(
            "Carried",
            f"{printable(abridged(outcome.carried))}, which change no output, though a "
            "prediction head speeds up generating; they are saved and counted in the size",
        )
    if report.cosine is not None:
        rows.add_row("Cosine", cosine_mean(outcome.source_model))
    if len(outcome.before) > 1:
        both = "The original ran in both float32 and bfloat16, and the faster is shown."
        rows.add_row("Timing", both)
    if outcome.prompt:
        rows.add_row("Prompt", outcome.prompt)
    original = outcome.before.get("float32", TimedRun())
    for label, run in ("Original", original), ("Quantized", outcome.after):
        if run.text is not None:
            rows.add_row(label, " ".join(printable(run.text).split()) or "(nothing)")
    saved = f"; the formats are in {printable(outcome.recipe_file)}" if outcome.recipe_file else ""
    if default_note:
        rows.add_row("Weights", default_note)
    if outcome.cache_formats and outcome.cache_formats.wider:
        rows.add_row("KV cache", f"{outcome.cache_formats}, whose keys have large outliers")
    count = len(outcome.source_model.images.calibration)
    images = f", with {count} image{'s' * (count > 1)}" if count else ""
    rows.add_row("Method", outcome.method + images + saved)
    if outcome.distilled:
        before, after = outcome.distilled
        loss = "KL" if report.kl is not None else "error"
        fell = f"fell from {before:.4f} to {after:.4f}"
        change = fell if after < before else "did not fall, so the tuning was undone"
        rows.add_row("Distilled", f"On held-out calibration data, the {loss} {change}")
    if outcome.kind != "fewbits":
        rows.add_row("Saved as", f"{outcome.kind}. {where_measured(outcome)}")
    rows.add_row("Kernel", kernels_in_words(outcome))
    for index, entry in enumerate(outcome.wide):
        others = f" and {entry.tensors - 1} more" if entry.tensors > 1 else ""
        line = f"{printable(entry.example)}{others}, {format_size(entry.bytes)}: {entry.reason}"
        rows.add_row("" if index else "Unquantized", line)
    return rows
