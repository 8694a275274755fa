"""`--tasks` gives a task of lm-evaluation-harness the answers that the harness's own HFLM does."""

import json
import random

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny import tiny_model, trained_tokenizer

import fewbits as fb
from fewbits.cli.samples import SampleOptions
from fewbits.evaluation import harness
from fewbits.execution.run_context import untracked
from fewbits.workflows.exam import Exam
from fewbits.workflows.questions import WantedTasks
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.whole_original import WholeOriginal

WORDS = ["model", "tokenizer", "hidden size", "return", "a quick fox", "config", "layers", "é"]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "index"}
WRITING = {
    "output_type": "generate_until",
    "doc_to_target": "{{written}}",
    "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8},
    "metric_list": [{"metric": "exact_match"}],
}
LIKELY = {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]}
TASKS = {
    "choice": CHOICE | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "shots": CHOICE | {"metric_list": [{"metric": "acc"}], "num_fewshot": 2},
    "starts": CHOICE | {"doc_to_text": "index", "doc_to_target": "{{text}}"},
    "likely": LIKELY | {"doc_to_target": "{{next}}"},
    "unprompted": LIKELY | {"doc_to_text": "", "doc_to_target": "{{text}}"},
    "writing": WRITING,
    "dialogue": WRITING | {"num_fewshot": 1, "description": "Go on.", "gen_prefix": "It is"},
    "votes": WRITING | {"repeats": 2},
}


def write_task(folder, name, task):
    data = {"data_files": {"test": str(folder / "data.json")}}
    common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (file := folder / f"{name}.yaml").write_text(
        json.dumps(common | {"doc_to_text": "{{text}}"} | task)
    )
    return str(file)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and tasks of which it gets some examples right."""
    folder, chance = tmp_path_factory.mktemp("tasks"), random.Random(0)
    tokenizer = trained_tokenizer("gpt-2")
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny_model(vocab_size=len(tokenizer), **ends).bfloat16().save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    model, rows = fb.load_model(folder / "model"), []
    for index in range(16):
        text = " ".join(chance.choices(WORDS, k=4)) + ":" + " " * (index == 0)
        ids = tokenizer(f"<s>{text}</s><s>", return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        written = tokenizer.decode(written, skip_special_tokens=True).split("e")[0].split("\n")[0]
        likeliest = model(tokenizer(text, return_tensors="pt").input_ids).logits[0, -1].argmax()
        right = {"written": written, "next": tokenizer.decode(likeliest)}
        row = {"text": text, "choices": chance.sample(WORDS, 3), "index": index % 3}
        rows.append(row | (right if index % 4 else {"written": "no", "next": " no"}))
    (folder / "data.json").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        write_task(folder, name, task)
    return folder


@pytest.mark.parametrize(
    ("name", "chat"), [*((name, None) for name in TASKS), ("shots", True), ("writing", False)]
)
def test_each_answer_is_the_harnesss_own(folder, name, chat):
    source, file = str(folder / "model"), str(folder / f"{name}.yaml")
    source_model = SourceModel(source, SampleOptions().read(), "nearest", "cpu", True)
    exam = Exam(source_model, WantedTasks([file], 100, chat))
    (task,) = exam.tasks
    model = WholeOriginal(source_model).on_kernels(source_model.open())
    jobs = [*exam.replies(model, task.requests, untracked)]

    is_written = TASKS[name]["output_type"] == "generate_until"
    samples = lm_eval.simple_evaluate(
        HFLM(source, dtype="float32", device="cpu"),
        tasks=[file],
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=is_written if chat is None else chat,
        bootstrap_iters=0,
    )["samples"][name]
    theirs = [each for sample in samples for resps in sample["resps"] for each in resps]
    if is_written:
        assert [job.text for job in jobs] == theirs
    else:
        ours = [sum(score.logprob for score in job.prompt_scores) for job in jobs]
        assert ours == pytest.approx([logprob for logprob, _ in theirs], abs=1e-3)
    right = [sample[task.facts.metric] for sample in samples]
    answers = task.graded(jobs)
    assert [answer.is_right for answer in answers] == right
    if name in ("choice", "starts", "likely", "writing") and chat is None:
        assert 0 < sum(right) < len(right)
    if TASKS[name]["output_type"] == "multiple_choice":
        pairs = zip(answers, task.facts.examples, strict=True)
        assert [answer.text == example.expected for answer, example in pairs] == right


def test_names_groups_and_files_in_one_command(folder, run, monkeypatch, short_timings):
    (folder / "both.yaml").write_text(json.dumps({"group": "both", "task": ["choice", "shots"]}))
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    monkeypatch.setattr(harness, "_manager", lambda _: manager)
    tasks = "--tasks", "both,likely", "--tasks", folder / "writing.yaml", "--task-limit", 20
    options = "--method", "nearest", "--max-tokens", 50, "--json", "--html", "page.html"
    status, out, err = run("compare", folder / "model", "float32", "int2", *tasks, *options)
    assert status == 0, err
    same, coarse = (row["tasks"] for row in json.loads(out)["rows"])
    assert [(x["examples"], x["available"], x["flipped"]) for x in same] == [
        (20, 32, 0), (16, 16, 0), (16, 16, 0),
    ]  # fmt: skip
    assert coarse[2]["verdict"] == "worse"
    assert "did you mean 'choice'" in run("compare", folder / "model", "--tasks", "choise")[2]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (WRITING | {"unsafe_code": True}, "runs code that the model writes"),
        (WRITING | {"doc_to_text": "{{absent}}"}, "'absent' is undefined"),
        (WRITING | {"generation_kwargs": {"max_gen_toks": 500}}, "lower --task-tokens"),
        (WRITING | {"dataset_kwargs": {"data_files": "absent.json"}}, "could not be read"),
        (CHOICE | {"metric_list": [{"metric": "f1"}]}, "right or wrong, but gives f1"),
        ({"output_type": "loglikelihood_rolling", "doc_to_target": "text"}, "use --text"),
        ({"task": None}, "check its YAML file"),
    ],
)
def test_a_mistake_is_one_line(folder, run, task, cause):
    status, out, err = run("compare", folder / "model", "--tasks", write_task(folder, "bad", task))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
