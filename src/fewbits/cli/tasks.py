"""The options that ask for task accuracy. Reading them does not import torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.errors import InputError
from fewbits.workflows.questions import QuestionFile, WantedTasks, read_questions
from fewbits.workflows.records import READERS, kind_of

_LIMIT = 200
_YAML = ".yaml", ".yml"


@dataclass(frozen=True)
class TaskOptions:
    tasks: Annotated[
        list[str] | None,
        Option(
            "--tasks",
            metavar="TASK,...",
            help="Also measure accuracy on these: JSONL files of prompts and answers, or "
            "lm-evaluation-harness's task names or YAML files. It can be repeated.",
        ),
    ] = None
    task_limit: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"The most examples of each task, drawn with a fixed seed. Default: {_LIMIT}.",
        ),
    ] = None
    task_tokens: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The most tokens in a reply. Default: the task's own, or 512 for a JSONL file.",
        ),
    ] = None
    task_chat: Annotated[
        bool | None,
        Option(
            "--task-chat/--no-task-chat",
            help="Put questions in the chat template. Default: where the model writes a reply, "
            "and not where choices are scored.",
        ),
    ] = None

    def read(self) -> WantedTasks | None:
        if not self.tasks:
            if (self.task_limit, self.task_tokens, self.task_chat) != (None,) * 3:
                raise InputError("--task-limit, --task-tokens and --task-chat need --tasks")
            return None
        if not (names := task_names(self.tasks)):
            raise InputError("--tasks is empty; give a task's name, or a JSONL or YAML file")
        tasks = [*map(_task, names)]
        return WantedTasks(tasks, self.task_limit or _LIMIT, self.task_chat, self.task_tokens)


def task_names(values: list[str]) -> list[str]:
    """Splits the values of --tasks at their commas, but for any in the name of a file."""
    lists = ([each] if Path(each).is_file() else each.split(",") for each in values)
    return [*dict.fromkeys(name.strip() for each in lists for name in each if name.strip())]


def is_public_task(name: str) -> bool:
    """Tells one of lm-evaluation-harness's own tasks from a file of the user's."""
    return name.replace("-", "_").isidentifier() and not Path(name).exists()


def _task(name: str) -> QuestionFile | str:
    path = Path(name).expanduser()
    if (kind := kind_of(path)) in READERS:
        return read_questions(path)
    if kind in _YAML or "/" in name or path.is_file():
        if not path.exists():
            raise FileNotFoundError(f"there is no file {name}; check the path given to --tasks")
        if kind not in _YAML:
            raise InputError(f"{name} is not a task; give a .jsonl file or a .yaml file")
    if not find_spec("lm_eval"):
        raise InputError(
            f'the task {name} needs lm-evaluation-harness: pip install "lm_eval>=0.4.13,<0.5", '
            "or give a JSONL file of prompts and answers"
        )
    return str(path)
