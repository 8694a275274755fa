"""What `fewbits quantize` prints: one screen, or one JSON document."""

import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fewbits.cli.render.terminal import printable, short_types, table
from fewbits.evaluation.report import Report, abridged
from fewbits.evaluation.size_breakdown import CARRIED, Packed
from fewbits.evaluation.throughput import QUESTION, TimedRun
from fewbits.gguf.file.layouts import TYPES
from fewbits.numeric.budgets import format_size
from fewbits.numeric.formats import Format
from fewbits.workflows.quantize import Outcome
from fewbits.workflows.source_model import SourceModel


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
        "method": outcome.source_model.method,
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
        "original": vars(outcome.before),
        "original_bfloat16": vars(outcome.before_in_bfloat16),
        "quantized": vars(outcome.after),
    }


def as_screen(outcome: Outcome, text_name: str | None, default_note: str | None) -> RenderableType:
    title = Text(printable(f"{outcome.source_model.source} → {outcome.output}"), style="bold")
    hint = f"Try it: fewbits generate {shlex.quote(str(outcome.output))} {shlex.quote(QUESTION)}"
    if outcome.prompt is None:
        hint = f"Load it in Python: fewbits.load_model({str(outcome.output)!r})"
    parts = title, _roles(outcome), _comparison(outcome), _notes(outcome, text_name, default_note)
    spaced = (line for part in parts for line in (part, ""))
    return Group(*spaced, Text(printable(hint), overflow="fold"))


def _scaling(*formats: Format) -> str:
    """Describes the scaling of formats that differ at most in their group sizes."""
    format = formats[0]
    if not format.is_scaled:
        return "none"
    if format.has_trellis:
        return f"{format.scale_dtype} per row and column"
    sizes = sorted({cols for rows, cols in (each.block for each in formats) if cols and rows == 1})
    per = "/".join(map(str, sizes)) or format.granularity
    zero_point = ", zero point" if format.asymmetric else ", minimum" if format.offset else ""
    levels = ", 2 levels" if format.double_quant or format.has_super_blocks else ""
    return f"{format.scale_dtype} per {per}{zero_point}{levels}"


def _storage(format: Format, kind: str) -> str:
    """Names the stored type. A GGUF file's users know it by llama.cpp's name."""
    return TYPES[format].name if kind == "gguf" and format in TYPES else str(format.dtype)


def _roles(outcome: Outcome) -> Table:
    rows = table("Role", "Storage", "Scaling", "Compute", "Accumulation", "Size", right=(5,))
    # A budget mixes many group sizes, which would not fit the screen with a row each.
    alike: dict[tuple[str, ...], list[Packed]] = {}
    for entry in outcome.packed:
        unmultiplied = "-" if entry.role == CARRIED else "lookup"
        compute = (
            (entry.compute or unmultiplied).replace("channel", "token").partition(":scale=")[0]
        )
        ungrouped = re.sub(r":g\d+", ":g", str(entry.format))
        storage = _storage(entry.format, outcome.kind)
        facts = entry.role, ungrouped, storage, compute, entry.accumulate or "-"
        alike.setdefault(facts, []).append(entry)
    for (role, _, storage, *arithmetic), entries in alike.items():
        scaling = _scaling(*(entry.format for entry in entries))
        size = format_size(sum(entry.bytes for entry in entries))
        rows.add_row(role, *map(short_types, (storage, scaling, *arithmetic)), size)
    wide = str(outcome.recipe.activations)
    rows.add_row("activations", wide, "none", wide, "float32", "-")
    cache = outcome.cache_formats.usual if outcome.cache_formats else None
    if outcome.prompt:
        scaling = _scaling(cache).replace("channel", "token") if cache else "none"
        is_integer = cache == Format("int8:token") and outcome.path.startswith("fused")
        sums = ("integers", "int32, then float32") if is_integer else (wide, "float32")
        rows.add_row("KV cache", str(cache.dtype) if cache else wide, scaling, *sums, "-")
        rows.add_row("token ids", "int64", "none", "-", "-", "-")
    return rows


def _speeds(outcome: Outcome) -> Iterator[tuple[str, float, str, float]]:
    """Yields a label, the original's best speed or 0, the dtype of that, and the new speed."""
    originals = {"float32": outcome.before, "bfloat16": outcome.before_in_bfloat16}
    for label, field in (
        ("Decode, tokens/s", "tokens_per_second"),
        ("Prefill, tokens/s", "prompt_tokens_per_second"),
        ("Forward, batches/s", "batches_per_second"),
    ):
        if after := getattr(outcome.after, field):
            fastest = max((getattr(run, field) or 0, name) for name, run in originals.items())
            yield label, *fastest, after


def _speed_note(outcome: Outcome) -> str:
    sentences = []
    if outcome.before_in_bfloat16 != TimedRun():
        sentences.append("The original ran in both float32 and bfloat16, and the faster is shown.")
    gains = [after > before for _, before, _, after in _speeds(outcome) if before]
    if gains and not any(gains) and outcome.kind == "fewbits":
        sentences.append("The result is no faster here; `fewbits compare` times other formats.")
    return " ".join(sentences)


def _comparison(outcome: Outcome) -> Table:
    rows, report = table("", "Original", "Quantized", "", right=(1, 2)), outcome.report
    ratio = outcome.original_bytes / outcome.bytes
    change = f"{ratio:.2f}x smaller" if ratio >= 1 else f"{1 / ratio:.2f}x larger"
    bits = f"{change}, {outcome.bits_per_weight:.2f} bits per weight"
    rows.add_row("Size", format_size(outcome.original_bytes), format_size(outcome.bytes), bits)
    for label, before, dtype, after in _speeds(outcome):
        if before:
            speed = f"{after / before:.2f}x the original in {dtype}"
            rows.add_row(label, _rate(before), _rate(after), speed)
        else:
            remark = "the original was streamed, and so not timed" if outcome.is_streamed else ""
            rows.add_row(label, "-", _rate(after), remark)
    if report.perplexity and report.reference_perplexity:
        change = f"{report.perplexity / report.reference_perplexity - 1:+.1%}"
        perplexities = f"{report.reference_perplexity:.2f}", f"{report.perplexity:.2f}"
        rows.add_row("Perplexity", *perplexities, change)
    if report.kl is not None:
        error = f"± {report.kl_standard_error:.4f} standard error"
        rows.add_row("KL, nats", "", f"{report.kl:.4f}", error)
        rows.add_row("Top-1 agreement", "", f"{report.top1:.1%}")
    if report.image_kl is not None:
        error = f"± {report.image_kl_standard_error:.4f} standard error"
        rows.add_row("KL on images, nats", "", f"{report.image_kl:.4f}", error)
        rows.add_row("Top-1 on images", "", f"{report.image_top1:.1%}")
    if (share := report.tower_error) is not None:
        rows.add_row(
            "Tower error", "", f"{share:.2%}", "of the norm of the original's image vectors"
        )
    if report.cosine is not None:
        rows.add_row(
            "Cosine", "", f"{report.cosine:.4f}", f"of embeddings, {report.pooling} pooling"
        )
    if report.score_error is not None:
        spread = f"; their spread is {report.score_spread:.3g}" if report.score_spread else ""
        rows.add_row("Score error", "", f"{report.score_error:.3g}", f"root mean square{spread}")
    if report.order is not None:
        remark = "of any two scores" + " for a query" * outcome.source_model.takes_pairs
        rows.add_row("Same order", "", f"{report.order:.1%}", remark)
    if (share := report.same_best) is not None:
        rows.add_row("Same best", "", f"{share:.1%}", "of the queries keep their best passage")
    for label, share, whole in (
        ("Output error", report.output_error, "outputs"),
        ("Weight error", report.weight_error, "weights"),
    ):
        if share is not None and not report.perplexity:
            rows.add_row(label, "", f"{share:.2%}", f"of the norm of the original's {whole}")
    return rows


def _rate(per_second: float) -> str:
    return f"{per_second:.{2 if per_second < 10 else 1}f}"


def _notes(outcome: Outcome, text_name: str | None, default_note: str | None) -> Table:
    rows = table("", "")
    rows.columns[0].style, rows.columns[0].no_wrap = "bold", True
    report = outcome.report
    measured = f"Measured on {measured_on(report, outcome.source_model, text_name)}."
    advice = measured if report.tokens else "See --inputs and --images."
    rows.add_row("Loss", printable(f"{report.reading} {advice}"))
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
    if speed := _speed_note(outcome):
        rows.add_row("Speed", speed)
    if outcome.prompt:
        rows.add_row("Prompt", outcome.prompt)
    for label, run in ("Original", outcome.before), ("Quantized", outcome.after):
        if run.text is not None:
            rows.add_row(label, " ".join(printable(run.text).split()) or "(nothing)")
    saved = f"; the formats are in {printable(outcome.recipe_file)}" if outcome.recipe_file else ""
    if default_note:
        rows.add_row("Weights", default_note)
    if outcome.cache_formats and outcome.cache_formats.wider:
        rows.add_row("KV cache", f"{outcome.cache_formats}, whose keys have large outliers")
    count = len(outcome.source_model.images.calibration)
    images = f", with {count} image{'s' * (count > 1)}" if count else ""
    rows.add_row("Method", outcome.source_model.method + images + saved)
    if outcome.distilled:
        before, after = outcome.distilled
        loss = "KL" if report.kl is not None else "error"
        fell = f"fell from {before:.4f} to {after:.4f}"
        change = fell if after < before else "did not fall, so the tuning was undone"
        rows.add_row("Distilled", f"On held-out calibration data, the {loss} {change}")
    if outcome.kind != "fewbits":
        remark = "Loss and speed were measured in fewbits, and will differ elsewhere"
        if outcome.kind == "gguf" and outcome.has_runtime_arithmetic:
            remark = "The loss predicts llama.cpp's. The speed was measured in fewbits"
        rows.add_row("Saved as", f"{outcome.kind}. {remark}")
    kernels = dict.fromkeys(entry.kernel for entry in outcome.packed if entry.kernel)
    rows.add_row(
        "Kernel", f"{'; '.join(kernels) or 'torch'}; {outcome.path}; threads: {outcome.threads}"
    )
    for index, entry in enumerate(outcome.wide):
        others = f" and {entry.tensors - 1} more" if entry.tensors > 1 else ""
        line = f"{printable(entry.example)}{others}, {format_size(entry.bytes)}: {entry.reason}"
        rows.add_row("" if index else "Unquantized", line)
    return rows
