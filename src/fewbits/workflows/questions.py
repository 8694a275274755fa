"""Reads a user's own file of prompts and answers. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fewbits.errors import InputError
from fewbits.utils.files import require_unicode
from fewbits.workflows.records import READERS, kind_of

# A record's prompt is all of these that it has, in this order. Its answer is the first of those.
_PROMPTS = "instruction", "context", "prompt", "question", "problem", "query", "input"
_ANSWERS = "answer", "answers", "target", "expected", "label", "completion", "output", "response"


class Question(NamedTuple):
    place: str  # in its file, for errors
    prompt: str
    accepted: list[str]
    is_verbatim: bool  # whether a base model is to go on from the prompt as it is


class QuestionFile(NamedTuple):
    name: str
    questions: list[Question]


@dataclass(frozen=True)
class WantedTasks:
    """What the user asked for. A setting that is None is left to each task."""

    tasks: Sequence[QuestionFile | str]  # A string is a name or a YAML file for the harness.
    limit: int
    uses_chat: bool | None = None
    reply_tokens: int | None = None


def read_questions(file: Path) -> QuestionFile:
    records = READERS[kind_of(file)](file)
    questions = [_question(record, f"{place} of {file}") for place, record in records]
    if not questions:
        raise InputError(f"{file} is empty; give each line a prompt and an answer")
    return QuestionFile(str(file), questions)


def _question(record: object, place: str) -> Question:
    given = record.items() if isinstance(record, dict) else ()
    fields = {key.lower(): value for key, value in given if value not in (None, "", [])}
    prompts = [fields[key] for key in _PROMPTS if key in fields]
    answer = next((fields[key] for key in _ANSWERS if key in fields), None)
    if not prompts or answer is None:
        found = f", only {', '.join(fields):.200}" if fields else ""
        raise InputError(
            f"{place} has no {'answer' if prompts else 'prompt'}{found}; write it as "
            '{"prompt": "What is 2 + 3?", "answer": "5"}'
        )
    if fields.keys() & {"choices", "options"}:
        raise InputError(
            f"{place} lists choices that the model would not see; write them into the prompt, or "
            "make a multiple_choice task in YAML"
        )
    answers = answer if isinstance(answer, list) else [answer]
    if not all(isinstance(each, str) and each.strip() for each in prompts):
        raise InputError(f"the prompt in {place} must be text that is not blank")
    # GSM8K has a worked solution before the mark.
    accepted = [str(each).rpartition("####")[2].strip() for each in answers]
    if not all(accepted) or not all(isinstance(each, str | int | float) for each in answers):
        raise InputError(f"the answer in {place} must be a text, a number, or a list of those")
    prompt = require_unicode("\n\n".join(prompts), f"the prompt in {place}")
    return Question(place, prompt, accepted, "prompt" in fields)
