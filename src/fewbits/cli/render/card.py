"""The report of `fewbits quantize` as it is published: in a model card, a plot and JSON.

None of them names a local file, or quotes the user's calibration, evaluation or task data.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from fewbits.checkpoints.documents import PLOT
from fewbits.checkpoints.gguf_names import projector_file
from fewbits.checkpoints.outputs import card_in, set_documents
from fewbits.cli.render import accuracy, runtimes, summary
from fewbits.cli.render.roles import mix_in_words
from fewbits.cli.tasks import is_public_task
from fewbits.evaluation.report import abridged
from fewbits.models.card import Card, as_text, code_block
from fewbits.numeric.choices import FEEDBACK_METHODS
from fewbits.workflows.compare import named_loss
from fewbits.workflows.outcome import Outcome

_ROUNDING = {
    "nearest": "Each weight was rounded to the nearest value of its format.",
    "search": "Each group of weights was rounded under the scale that gave it the least error.",
    "gptq": "The weights were rounded by GPTQ, in which each makes up for the error of the others.",
    "autoround": "The rounding was learned by gradient, block by block, as in AutoRound.",
}
_MEANINGS = {
    "KL, nats": "KL is the mean over positions of KL(original in float32 ‖ quantized).",
    "Top-1 agreement": "Top-1 agreement is how often both rank the same choice first.",
}
# These fields of the JSON hold paths, or an error's message.
_LOCAL = "model", "output", "untimed"


def write_cards(
    card: Card, folder: Path, outcomes: Sequence[Outcome], has_own_data: bool
) -> Path | None:
    """Documents each model's folder, and `folder` if it holds models. Returns the main card.

    has_own_data: Whether the user gave the data that the loss was measured on.
    """
    public = [*map(_without_task_files, outcomes)]
    contents = {each.output: [each] for each in public if each.output.is_dir()}
    contents |= {folder: public} if folder.is_dir() else {}
    for path, held in contents.items():
        set_documents(path, _documents(card, path, held, has_own_data))
    return card_in(folder) if contents else None


def _without_task_files(outcome: Outcome) -> Outcome:
    tasks = [
        x if is_public_task(x.task.name) else replace(x, task=x.task._replace(name=f"Task {i + 1}"))
        for i, x in enumerate(outcome.tasks)
    ]
    return replace(outcome, tasks=tasks)


def _documents(
    card: Card, folder: Path, outcomes: Sequence[Outcome], has_own_data: bool
) -> dict[str, bytes]:
    reports = [*map(_report, outcomes)]
    report, usage = reports[0], None
    if outcomes[0].output != folder:
        names = [each.output.name for each in outcomes]
        report = {"sizes": [{"output": k} | x for k, x in zip(names, reports, strict=True)]}
        usage = _usage(card, outcomes)
    loss, method = [*_loss(outcomes, has_own_data)], [*_method(outcomes)]
    plot = {PLOT: _plot(outcomes)} if len(outcomes) > 1 else {}
    return card.documents(loss, method, report, usage) | plot


def _report(outcome: Outcome) -> dict[str, object]:
    document = {k: x for k, x in summary.as_document(outcome).items() if k not in _LOCAL}
    document["tasks"] = [  # The flipped examples are counted, since they quote the questions.
        accuracy.as_document(each) | {"lost": len(each.lost), "gained": len(each.gained)}
        for each in outcome.tasks
    ]
    return document


def shown_size(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the model that example commands run, which is the middle one by size."""
    return sorted(outcomes, key=lambda each: each.bytes)[len(outcomes) // 2]


def _usage(card: Card, outcomes: Sequence[Outcome]) -> str:
    path = shown_size(outcomes).output
    if path.is_dir():
        return card.usage(path.name)
    with chdir(path.parent):
        commands = runtimes.commands(Path(path.name))
    return code_block("sh", *(f"# In {program}\n{line}" for program, line in commands.items()))


def _loss(outcomes: Sequence[Outcome], has_own_data: bool) -> Iterator[str]:
    first, rows = outcomes[0], summary.sizes_table(outcomes)
    lines = [[*map(as_text, row)] for row in rows]
    is_listed = len(outcomes) > 1 or first.output.is_file()
    for line, each in zip(lines[2:], outcomes, strict=True):
        line[0] = f"[{line[0]}]({each.output.name})" if is_listed else line[0]
    lines.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if len(outcomes) > 1:
        yield f"![The loss against the size]({PLOT})"
    for each in outcomes:
        words = each.report.reading, *map(accuracy.in_words, each.tasks)
        yield _labelled(each, outcomes, " ".join(words))
    notes = [_MEANINGS[label] for label in rows[0] if label in _MEANINGS]
    if first.report.tokens:
        name = "the publisher's own data" if has_own_data else None
        data = summary.measured_on(first.report, first.source_model, name)
        data = data.replace("the built-in", "fewbits' built-in")
        windows = f", in windows of {first.source_model.context}" * bool(first.report.perplexity)
        notes.insert(
            0, f"The loss was measured on {data}{windows}, apart from any calibration data."
        )
        notes.append("Figures from other data are not comparable.")
    if first.report.cosine is not None:
        notes.append(summary.cosine_mean(first.source_model).replace("It", "The cosine", 1))
    if first.kind != "fewbits":
        notes.append(f"{summary.where_measured(first)}.")
    if first.before:
        faster = "the faster of " * (len(first.before) > 1)
        notes.append(f"The original was timed in torch, in {faster}{' and '.join(first.before)}.")
    device, kernels = first.source_model.device.type, summary.kernels_in_words(first)
    yield as_text(" ".join([*notes, f"The device was {device} ({kernels})."]))


def _labelled(outcome: Outcome, outcomes: Sequence[Outcome], text: str) -> str:
    return f"**{as_text(outcome.size)}:** " * (len(outcomes) > 1) + as_text(text)


def _method(outcomes: Sequence[Outcome]) -> Iterator[str]:
    first, source_model = outcomes[0], outcomes[0].source_model
    has_feedback = first.method not in FEEDBACK_METHODS or first.calibration_tokens
    notes = [_ROUNDING[first.method if has_feedback else "search"]]
    if len({each.method for each in outcomes}) > 1:
        notes = [_labelled(each, outcomes, _ROUNDING[each.method]) for each in outcomes]
    if first.calibration_tokens:
        amount = f"{first.calibration_tokens:,} tokens of " * source_model.is_causal
        data = "text that the model wrote" if source_model.is_causal else "fewbits' built-in pairs"
        data = "the publisher's own data" if source_model.has_own_calibration else data
        notes.append(f"The calibration data was {amount}{data}.")
    if first.at_8_bits:
        notes.append(f"No input ran {abridged(first.at_8_bits)}, so those keep 8 bits.")
    if first.output.is_file() and projector_file(first.output).is_file():
        notes.append("The vision tower is in an mmproj file, which counts in the size.")
    yield as_text(" ".join(notes))
    for each in outcomes:
        roles = dict.fromkeys(entry.role for entry in each.packed)
        notes = [mix_in_words(x, [p for p in each.packed if p.role == x], each.kind) for x in roles]
        if each.distilled and each.distilled.after < each.distilled.before:  # Or it was undone.
            notes.append("Scales, norms and biases were then tuned on the original's outputs.")
        yield _labelled(each, outcomes, " ".join(notes))


def _plot(outcomes: Sequence[Outcome]) -> bytes:
    from fewbits.cli.render.loss_plot import Point, loss_plot  # matplotlib is slow to import.

    points = [Point(x.size, x.bytes, named_loss(x.report)[1]) for x in outcomes]
    figure = loss_plot(points, named_loss(outcomes[0].report)[0])
    figure.savefig(picture := io.BytesIO(), format="png", dpi=100, metadata={"Software": None})
    return picture.getvalue()
