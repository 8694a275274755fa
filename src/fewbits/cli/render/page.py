"""The page that `fewbits compare --html` writes. It has no script, and loads nothing."""

import io
from importlib.resources import files

import matplotlib
from jinja2 import Environment, StrictUndefined

from fewbits.cli.render import accuracy, ranking
from fewbits.cli.render.loss_plot import Point, loss_plot
from fewbits.cli.render.terminal import printable
from fewbits.workflows.compare import Comparison, Row, named_loss

_MOST_FLIPS = 10  # of each direction, for each row and task


def as_page(comparison: Comparison, text_name: str | None) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = (files("fewbits.cli.render") / "page.html").read_text(encoding="utf-8")
    headers, cells = ranking.cells(comparison)
    report, rows = comparison.rows[0].report, comparison.rows
    return environment.from_string(template).render(
        source=comparison.source_model.source,
        rows=rows,
        headers=headers,
        cells=cells,
        notes=ranking.notes(comparison, text_name),
        tasks=[(accuracy.task_table(task), task) for task in ranking.by_task(comparison)],
        most_flips=_MOST_FLIPS,
        chart=_chart(rows),
        fastest=max(row.speed or 0 for row in rows),
        speed_unit="decoded tokens" if rows[0].run.text is not None else "batches",
        has_inputs=report.weight_error is None,
    )


def _chart(rows: list[Row]) -> str:
    """Draws loss against size, and returns the chart as SVG."""
    points = [Point(row.name, row.bytes, row.loss, bool(row.beaten_by)) for row in rows]
    figure = loss_plot(points, named_loss(rows[0].report)[0])
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewbits"}):
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
