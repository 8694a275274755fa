"""What `fewbits compare` prints: one table, or one JSON document."""

from collections.abc import Callable
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.text import Text

from fewbits.cli.render import accuracy
from fewbits.cli.render.summary import cosine_mean, image_hint, measured_on, report_figures
from fewbits.cli.render.terminal import printable, table
from fewbits.evaluation.accuracy import Accuracy
from fewbits.evaluation.report import abridged
from fewbits.numeric.budgets import format_size
from fewbits.numeric.choices import FEEDBACK_METHODS
from fewbits.workflows.compare import Comparison, Row


def _kl(value: float) -> str:
    return f"{value:.4f}" if value >= 1e-4 or value == 0 else f"{value:.0e}"


_COLUMNS: tuple[tuple[str, Callable[[Row], float | None], Callable[[float], str]], ...] = (
    ("Size", lambda row: row.bytes, lambda size: format_size(int(size))),
    ("Bits", lambda row: row.bits_per_weight, "{:.2f}".format),
    ("KL", lambda row: row.report.kl, _kl),
    ("Perplexity", lambda row: row.report.perplexity, "{:.2f}".format),
    ("Top-1", lambda row: row.report.top1, "{:.1%}".format),
    ("Image KL", lambda row: row.report.image_kl, _kl),
    ("Tower error", lambda row: row.report.tower_error, "{:.1%}".format),
    ("Cosine", lambda row: row.report.cosine, "{:.4f}".format),
    ("Score error", lambda row: row.report.score_error, "{:.3g}".format),
    ("Order", lambda row: row.report.order, "{:.1%}".format),
    (
        "Output error",
        lambda row: None if row.report.perplexity else row.report.output_error,
        "{:.2%}".format,
    ),
    ("Weight error", lambda row: row.report.weight_error, "{:.2%}".format),
    ("Decode", lambda row: row.run.tokens_per_second, "{:.1f}".format),
    ("Prefill", lambda row: row.run.prompt_tokens_per_second, "{:.0f}".format),
    ("Batches/s", lambda row: row.run.batches_per_second, "{:.2f}".format),
)


def cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """Returns the headers of the figures that apply to this model, and each row's cells."""
    rows = comparison.rows
    columns = [c for c in _COLUMNS if any(c[1](row) is not None for row in rows)]
    texts = [
        ["-" if (value := read(row)) is None else show(value) for _, read, show in columns]
        for row in rows
    ]
    return [header for header, _, _ in columns], texts


def notes(comparison: Comparison, text_name: str | None) -> list[str]:
    rows, report = comparison.rows, comparison.rows[0].report
    source_model, lines = comparison.source_model, []
    if report.weight_error is not None:
        lines.append(
            "There were no inputs, so only the weights are compared; see --inputs and --images."
        )
    else:
        data = measured_on(report, source_model, text_name)
        lines.append(f"Loss is against float32, on {data}.")
    if report.reference_perplexity:
        lines[-1] += f" The original's perplexity is {report.reference_perplexity:.2f}."
    if report.cosine is not None:
        pooled = f"The cosine compares embeddings, with {report.pooling} pooling"
        lines.append(f"{pooled}. {cosine_mean(source_model)}")
    if report.tower_error is not None:
        lines.append("Tower error is the relative error of the vectors that stand for an image.")
    if report.order is not None:
        lines.append("Order is how often two scores for one query keep the original's order.")
    if unmeasured := [*dict.fromkeys(name for row in rows for name in row.report.unmeasured)]:
        kept = " A format under 8 bits leaves them at 8." * comparison.has_recipes
        kept += image_hint(source_model)
        lines.append(f"The inputs never ran {abridged(unmeasured)}, so the loss omits them.{kept}")
    elif report.image_kl is not None and comparison.has_recipes and image_hint(source_model):
        lines.append(f"A format under 8 bits leaves the tower at 8.{image_hint(source_model)}")
    if any(row.run.tokens_per_second for row in rows):
        threads = f"{comparison.threads} thread{'s' * (comparison.threads > 1)}"
        lines.append(f"Decode and prefill are in tokens per second, on {threads}.")
    if any(row.run.batches_per_second for row in rows):
        lines.append("Batches/s times a forward pass over the first batch of those inputs.")
    if comparison.has_recipes:
        hint = "" if source_model.method in FEEDBACK_METHODS else " They lose less with gptq."
        lines.append(f"The weights were rounded with --method {source_model.method}.{hint}")
    if any(row.beaten_by for row in rows):
        lines.append(
            "A row is beaten by one that is as good in size, loss and speed, and better in one."
        )
    general = [row.name for row in rows if row.path != "fused blocks"]
    if general and len(general) < len(rows):
        lines.append(f"These run without some of fewbits' fused blocks: {', '.join(general)}.")
    if comparison.too_large:
        lines.append(f"These would not fit in memory: {', '.join(comparison.too_large)}.")
    return lines


def by_task(comparison: Comparison) -> list[dict[str, Accuracy]]:
    """Returns, for each task, every row's result by the row's name."""
    rows = comparison.rows
    return [{row.name: row.tasks[i] for row in rows} for i in range(len(rows[0].tasks))]


def as_screen(comparison: Comparison, text_name: str | None) -> RenderableType:
    headers, texts = cells(comparison)
    beaten = "Beaten by" if any(row.beaten_by for row in comparison.rows) else ""
    rows = table("", *headers, beaten, right=tuple(range(1, len(headers) + 1)))
    for column in rows.columns[1:-1]:
        column.no_wrap = True
    for row, figures in zip(comparison.rows, texts, strict=True):
        names = printable(row.name), printable(row.beaten_by or "")
        rows.add_row(names[0], *figures, names[1], style="dim" if row.beaten_by else None)
    title = Text(printable(comparison.source_model.source), style="bold")
    lines = (Text(printable(note)) for note in notes(comparison, text_name))
    tasks = (part for task in by_task(comparison) for part in ("", accuracy.as_screen(task)))
    return Group(title, "", rows, "", *lines, *tasks)


def as_document(comparison: Comparison) -> dict[str, object]:
    rows = [
        {
            "name": row.name,
            "bytes": row.bytes,
            "bits_per_weight": row.bits_per_weight,
            **report_figures(row.report),
            **asdict(row.run),
            "path": row.path,
            "beaten_by": row.beaten_by,
            "tasks": [*map(accuracy.as_document, row.tasks)],
        }
        for row in comparison.rows
    ]
    facts = {"model": comparison.source_model.source, "method": comparison.source_model.method}
    return facts | {"rows": rows, "too_large": comparison.too_large}
