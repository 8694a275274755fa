"""Measures accuracy on GSM8K beside KL, for our models and for llama.cpp's files.

GSM8K_MODEL names one of models.py's models, and GSM8K_PROBLEMS is the number of problems. Each
answer is kept as it is written, so a run resumes, and a larger number adds to a smaller one's.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from model_files import TEXTS, ModelFiles
from models import HUB_IDS, LARGE
from tables import print_header, print_row
from texts import data_file

from fewbits.cli.render.accuracy import paired_cells
from fewbits.cli.render.terminal import track
from fewbits.cli.samples import SampleOptions
from fewbits.evaluation.accuracy import Accuracy, Answer
from fewbits.execution.run_context import digest
from fewbits.runtime.job import Job
from fewbits.workflows.compare import load_candidate
from fewbits.workflows.exam import Exam
from fewbits.workflows.questions import WantedTasks, read_questions
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.whole_original import WholeOriginal

_PROBLEMS = 500


def answers(exam: Exam, folder: Path, name: str, load: Callable[[], Any]) -> list[Answer]:
    """Returns a model's answers, and loads it only if the folder lacks some of its replies."""
    (task,), file = exam.tasks, folder / f"{name}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    file.touch()
    whole = file.read_bytes().rfind(b"\n") + 1  # An interruption may have left half a line.
    os.truncate(file, whole)
    kept = {key: reply for key, *reply in map(json.loads, file.read_bytes().splitlines())}
    keys = [digest([*ids], settings.max_new_tokens) for ids, settings in task.requests]
    missing = {key: each for key, each in zip(keys, task.requests, strict=True) if key not in kept}
    if missing:
        print(f"Answering {len(missing)} problems for {file}", file=sys.stderr)
        jobs = exam.replies(load(), [*missing.values()], track)
        with file.open("a", encoding="utf-8") as stream:
            for key, job in zip(missing, jobs, strict=True):
                kept[key] = [job.text, job.finish_reason]
                print(json.dumps([key, *kept[key]]), file=stream, flush=True)
    jobs = [Job([], None) for _ in keys]
    for key, job in zip(keys, jobs, strict=True):
        job.text, job.finish_reason = kept[key]
    return task.graded(jobs)


def main(keep: Path) -> None:
    if (name := os.environ.get("GSM8K_MODEL", LARGE)) not in HUB_IDS:
        raise SystemExit(f"GSM8K_MODEL must be one of {', '.join(HUB_IDS)}")
    files, count = ModelFiles(keep, name), int(os.environ.get("GSM8K_PROBLEMS", _PROBLEMS))
    source_model = SourceModel(files.hub_id, SampleOptions().read(), "nearest", "cpu", None)
    exam = Exam(source_model, WantedTasks([read_questions(data_file("gsm8k/test.jsonl"))], count))
    answers_of, facts = partial(answers, exam, keep / name / "gsm8k"), exam.tasks[0].facts
    makers = {
        "Our default": partial(files.ours, "", calibrated=False),
        "llama.cpp's Q4_K_M": partial(files.theirs, "Q4_K_M"),
        "Ours, `--size Q2_K`": partial(files.ours, "--size Q2_K", calibrated=False),
        "llama.cpp's Q2_K": partial(files.theirs, "Q2_K"),
    }
    whole = WholeOriginal(source_model)
    reference = answers_of("original", lambda: whole.on_kernels(source_model.open()))
    paired = "Change, points", "95% interval", "Flipped", "Verdict"
    losses = [f"KL, {text}" for text in TEXTS]
    print_header(f"{name}, {len(reference)} problems", "MB", *losses, "Accuracy", *paired)
    size, accuracy = source_model.stored_bytes(), Accuracy(facts, reference).accuracy
    print_row(
        "The original", f"{size / 1e6:.0f}", *[""] * len(losses), f"{accuracy:.1%}", *[""] * 4
    )
    for label, make in makers.items():
        score = files.score(path := make())
        files.free_original()
        load = partial(load_candidate, str(path), source_model.device)
        found = answers_of(f"{path.parent.name}-{path.name}-{path.stat().st_mtime_ns}", load)
        result = Accuracy(facts, found, reference)
        print_row(
            *(label, f"{score.bytes / 1e6:.0f}", *(f"{loss:.4f}" for loss in score.losses)),
            *(f"{result.accuracy:.1%}", *paired_cells(result)),
        )
