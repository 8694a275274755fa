"""Task accuracy as a table, as sentences and as JSON."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from fewbits.cli.render.terminal import printable, table
from fewbits.evaluation.accuracy import CLOSE, Accuracy, Answer, Flip, share_right

_MANY_CUT = 0.1  # The share of replies that may reach their limit before a note says so.


class TaskTable(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]  # Each starts with a model's name.
    notes: list[str]


def _points(share: float) -> str:
    return f"{100 * share:+.1f}" if share else "0.0"


def paired_cells(result: Accuracy) -> list[str]:
    """Returns the difference, its interval, the flips and the verdict, if the original answered."""
    if result.interval is None:
        return []
    interval = " to ".join(map(_points, result.interval))
    return [_points(result.difference or 0), interval, f"{result.flipped:.1%}", str(result.verdict)]


def _sample(result: Accuracy) -> str:
    count, available = len(result.answers), result.task.available
    return f"{count:,} of " * (count < available) + f"{available:,} example{'s' * (available > 1)}"


def _cut(answers: Sequence[Answer]) -> int:
    return sum(answer.is_cut for answer in answers)


def _cautions(results: Sequence[Accuracy]) -> list[str]:
    """Says what keeps these results on one task from telling more, and what would help."""
    first, verdicts, lines = results[0], {each.verdict for each in results}, []
    count = len(first.answers)
    if not first.reference:
        lines.append("The original does not fit in memory, so there is no difference to give.")
    if "too hard to tell" in verdicts:
        lines.append("The original gets none right, so this task cannot show a loss.")
    if "too few to tell" in verdicts:
        remedy = "raise --task-limit" if count < first.task.available else "use a larger task"
        lines.append(
            f"The examples are too few to tell a change of {100 * CLOSE:.0f} points from none; "
            f"{remedy}."
        )
    cut = max(_cut(answers) for each in results for answers in (each.answers, each.reference))
    if cut > _MANY_CUT * count:
        lines.append(f"Up to {cut:,} of a model's replies were cut off; see --task-tokens.")
    return lines


def in_words(result: Accuracy) -> str:
    found = f"{result.task.name}: {result.accuracy:.1%} right on {_sample(result)}"
    if cells := paired_cells(result):
        difference, interval, flipped, verdict = cells
        found += (
            f", against the original's {result.original_accuracy:.1%}: {verdict}. The change is "
            f"{difference} points (95% interval {interval}), and {flipped} of the answers flipped"
        )
    return " ".join([f"{found}.", *_cautions([result])])


def task_table(results: dict[str, Accuracy]) -> TaskTable:
    """Takes each model's result on one task, by the model's name."""
    first = next(iter(results.values()))
    headers = ["Accuracy"]
    rows = [[name, f"{each.accuracy:.1%}", *paired_cells(each)] for name, each in results.items()]
    template = "with" if first.task.uses_chat else "without"
    notes = [f"The metric is {first.task.metric}, {template} a chat template."]
    if first.reference:
        headers += "Change, points", "95% interval", "Flipped", "Verdict"
        rows.insert(0, ["the original", f"{share_right(first.reference):.1%}", "", "", "", ""])
        notes[0] += " A flipped answer turned from right to wrong, or the reverse."
    title = f"Accuracy on {first.task.name}, {_sample(first)}"
    return TaskTable(title, headers, rows, notes + _cautions([*results.values()]))


def as_screen(results: dict[str, Accuracy]) -> RenderableType:
    title, headers, cells, notes = task_table(results)
    rows = table("", *headers, right=(1, 2, 3, 4))
    for row in cells:
        rows.add_row(*map(printable, row))
    lines = (Text(printable(note)) for note in notes)
    return Group(Text(printable(title), style="bold"), "", rows, "", *lines)


def _flip(flip: Flip) -> dict[str, object]:
    return flip._asdict() | {"original": flip.original.text, "quantized": flip.quantized.text}


def as_document(result: Accuracy) -> dict[str, object]:
    figures = "accuracy", "original_accuracy", "difference", "interval", "flipped", "verdict"
    return {
        "name": result.task.name,
        "metric": result.task.metric,
        "chat_template": result.task.uses_chat,
        "examples": len(result.answers),
        "available": result.task.available,
        **{name: getattr(result, name) for name in figures},
        "cut_off": _cut(result.answers),
        "lost": [*map(_flip, result.lost)],
        "gained": [*map(_flip, result.gained)],
    }
