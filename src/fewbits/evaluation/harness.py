"""The tasks of lm-evaluation-harness, which writes their prompts and grades their answers."""

import io
import logging
import random
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from fewbits.errors import InputError
from fewbits.evaluation.accuracy import Answer, Example, TaskFacts
from fewbits.evaluation.answering import Asking, Request
from fewbits.numeric.names import did_you_mean
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Settings

# The names of metrics that call an answer right or wrong. The first that a task has is reported.
_METRICS = "^acc_norm$", "^acc$", "^exact_match$", r"(^|_)(acc|accuracy|em|exact|match)(_|$)"
_LENIENT_FILTER = "flexible-extract"  # A strict one would count a change of format as a loss.
_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


@contextmanager
def _running(name: str) -> Iterator[None]:
    """Hides the harness's logs and progress bars, and words a task's failure as one line.

    A task is a program that the user chose, so whatever it raises is no bug of ours.
    """
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except InputError:
        raise
    except Exception as error:
        remedy = "check its YAML file and its data"
        if isinstance(error, ImportError):
            remedy = "install the package that it needs"
        elif isinstance(error, OSError):
            remedy = (
                "its data could not be read or downloaded, so check the path, the connection, and "
                "`hf auth login` if it is gated"
            )
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise InputError(f"the task {name} fails; {remedy}. {cause}") from error
    finally:
        logging.disable(disabled)


@cache
def _manager(has_names: bool) -> Any:
    """Listing the harness's own tasks takes seconds, which a task's file need not wait for."""
    return TaskManager(include_defaults=has_names)


def _load(name: str) -> list[Any]:
    """Returns a task, or those of a group or a tag."""
    is_file = Path(name).is_file()
    manager = _manager(not is_file or bool(re.search(rb"(?m)^group *:", Path(name).read_bytes())))
    if not is_file and name not in manager.all_tasks:
        raise InputError(
            f"there is no file {name}, nor such a task among those that `lm_eval ls tasks` lists"
            + did_you_mean(name, manager.all_tasks)
        )
    tasks = [*manager.load([name])["tasks"].values()]
    for task in tasks:
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(
                f"the task {name} runs code that the model writes, which fewbits never does; run "
                "lm_eval itself against `fewbits serve`"
            )
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"the task {name} needs images or sound; choose a task of text")
        if task.OUTPUT_TYPE == "loglikelihood_rolling":
            raise InputError(f"the task {name} has no answers; for perplexity, use --text")
    return tasks


class HarnessTask:
    """A task, a group or a tag. A group's examples are pooled, and so each counts alike."""

    def __init__(self, name: str, asking: Asking) -> None:
        self._name, self._asking, self._truncated = name, asking, 0
        with _running(name):
            tasks = _load(name)
            pool = [(task, index) for task in tasks for index in range(len(task.eval_docs))]
            if not pool:
                raise InputError(f"the task {name} has no examples; check its data")
            # Likelihoods are published without a chat template, and replies with one.
            writes = all(task.OUTPUT_TYPE == "generate_until" for task in tasks)
            uses_chat = writes and bool(asking.tokenizer.chat_template)
            uses_chat = uses_chat if asking.uses_chat is None else asking.uses_chat
            chosen = (pool[index] for index in sorted(asking.drawn(len(pool))))
            self._tasks = []
            for task, pairs in groupby(chosen, lambda pair: pair[0]):
                self._build(task, [index for _, index in pairs], uses_chat)
                self._tasks.append(task)
            self._instances = [each for task in self._tasks for each in task.instances]
            self.requests = [self._request(each, i) for i, each in enumerate(self._instances)]
            examples = [_example(task, instances) for task, instances in self._by_example()]
            # Grading blank replies finds a task's faults before any model has worked on it.
            self._metrics: dict[str, None] = {}
            self.graded([Job([], None) for _ in self.requests])
        self.facts = TaskFacts(name, ", ".join(self._metrics), examples, len(pool), uses_chat)
        if self._truncated:
            message = f"{self._truncated} prompts of {name} lose their starts, to fit the context"
            warnings.warn(message, stacklevel=2)

    def _build(self, task: Any, indices: list[int], uses_chat: bool) -> None:
        def chat(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> Any:
            return self._asking.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                enable_thinking=False,
            )

        random.seed(DEFAULT_RANDOM_SEED)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        task.build_all_requests(
            samples=indices,
            apply_chat_template=uses_chat,
            fewshot_as_multiturn=uses_chat,
            chat_template=chat if uses_chat else None,
        )
        # The harness would repeat each of these itself.
        task.instances[:] = [each for each in task.instances for _ in range(each.repeats)]

    def _by_example(self) -> Iterator[tuple[Any, list[Any]]]:
        for task in self._tasks:
            for _, instances in groupby(task.instances, lambda each: each.doc_id):
                yield task, [*{each.idx: each for each in instances}.values()]

    def _ids(self, text: str) -> list[int]:
        tokenizer = self._asking.tokenizer
        has_start = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        return [*tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)]

    def _request(self, instance: Any, seed: int) -> Request:
        tokenizer, (prompt, given) = self._asking.tokenizer, instance.args
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if instance.request_type == "generate_until":
            options = normalize_gen_kwargs(given)
            count = self._asking.reply_tokens or options["max_gen_toks"]
            sampling = {name: options[name] for name in _SAMPLING if name in options}
            stops = [*filter(None, options["until"])]
            settings = Settings(count, seed=seed, stop=stops, **sampling)
            return self._fitted(self._ids(prompt) or [start], count, 0), settings
        # The harness moves a prompt's last spaces to its continuation, whose first token has them.
        head = self._ids(prompt.rstrip())
        tail = self._ids(prompt + given)[len(head) :]
        ids = self._fitted((head or [start]) + tail, 0, len(tail))
        return ids, Settings(0, logprobs=1, scores_prompt=True, first_scored=len(ids) - len(tail))

    def _fitted(self, ids: list[int], written: int, scored: int) -> list[int]:
        """Drops the start of a prompt that is too long, as the harness does."""
        if (room := self._asking.context - written) <= scored:
            raise InputError(
                f"the answers of {self._name} take up to {written + scored} tokens, and the model "
                f"takes {self._asking.context} in all; "
                + ("lower --task-tokens" if written else "choose another task")
            )
        self._truncated += len(ids) > room
        return ids[-room:]

    def graded(self, jobs: Sequence[Job]) -> list[Answer]:
        cut = set()
        for instance in self._instances:
            instance.resps = []
        for instance, job in zip(self._instances, jobs, strict=True):
            if instance.request_type == "generate_until":
                instance.resps.append(job.text)
                cut |= {id(instance)} if job.finish_reason == "length" else set()
            else:
                is_greedy = all(each.token == each.top[0][0] for each in job.prompt_scores)
                instance.resps.append((sum(each.logprob for each in job.prompt_scores), is_greedy))
        with _running(self._name):
            for task in self._tasks:
                task.apply_filters()
            return [self._answer(*pair, id(pair[1][0]) in cut) for pair in self._by_example()]

    def _answer(self, task: Any, instances: list[Any], is_cut: bool) -> Answer:
        filters = [*instances[0].filtered_resps]
        filter = _LENIENT_FILTER if _LENIENT_FILTER in filters else filters[0]
        results = [each.filtered_resps[filter] for each in instances]
        scores = task.process_results(instances[0].doc, results)
        metric = next((x for pattern in _METRICS for x in scores if re.search(pattern, x)), None)
        if metric is None or scores[metric] not in (0, 1):
            raise InputError(
                f"the task {self._name} does not call each answer right or wrong, but gives "
                f"{', '.join(scores)}; choose another, or run lm_eval against `fewbits serve`"
            )
        self._metrics[metric if filter == "none" else f"{metric} ({filter})"] = None
        return Answer(_said(task, instances, metric), bool(scores[metric]), is_cut)


def _choices(task: Any, instances: list[Any]) -> list[str]:
    return [*map(str, task.doc_to_choice(instances[0].doc))]


def _example(task: Any, instances: list[Any]) -> Example:
    """Describes an example without its few-shot prompt."""
    doc = instances[0].doc
    question, expected = task.doc_to_text(doc), task.doc_to_target(doc)
    if getattr(task, "multiple_input", False):  # The choices are the starts of one continuation.
        question, expected = f"… {expected}", question
    each = expected if isinstance(expected, list) else [expected]
    if task.config.doc_to_choice is not None:
        choices = dict(enumerate(_choices(task, instances)))
        each = [choices.get(x, x) if isinstance(x, int) else x for x in each]
    return Example(str(question), " or ".join(str(x).strip() for x in each))


def _said(task: Any, instances: list[Any], metric: str) -> str:
    """Returns a model's reply, or the choice that it finds likeliest."""
    results = [each.resps[0] for each in instances]
    if instances[0].request_type == "generate_until":
        return str(results[0])
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.doc_to_choice is None:
        return "log probability " + ", ".join(f"{logprob:.2f}" for logprob, _ in results)
    scores = {
        choice: logprob / (len(choice) or 1) if metric == "acc_norm" else logprob
        for choice, (logprob, _) in zip(_choices(task, instances), results, strict=False)
    }
    return max(scores, key=scores.__getitem__)
