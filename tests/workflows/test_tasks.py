import json
import sys
from unittest import mock

import pytest
import torch
from tiny import byte_tokenizer, logits, other_model, tiny_model, token_ids

import fewbits as fb
from fewbits.cli.samples import SampleOptions
from fewbits.evaluation.answering import replies
from fewbits.execution.run_context import untracked
from fewbits.inference.runners import graph_runner
from fewbits.runtime.requests import Settings
from fewbits.runtime.runner import GraphRunner
from fewbits.workflows import whole_original
from fewbits.workflows.question_task import QuestionTask
from fewbits.workflows.questions import read_questions
from fewbits.workflows.source_model import SourceModel

QUICK = "--max-tokens", 50, "--method", "nearest", "--task-tokens", 6
PROMPTS = [f"<img src=x>\x1b[2J {index}{chr(65 + index)}" for index in range(24)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def greedy(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True).strip()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that writes only letters, so that its replies can be a file's answers."""
    model, tokenizer = tiny_model("qwen2").bfloat16(), byte_tokenizer()
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    model.lm_head.weight.data[[i for i in range(len(tokenizer)) if i not in letters]] = 0
    model.save_pretrained(folder := tmp_path_factory.mktemp("letters"))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def questions(folder, tmp_path_factory):
    """Three quarters of its answers are what transformers writes with the original."""
    model, tokenizer = fb.load_model(folder), byte_tokenizer()
    answers = [greedy(model, tokenizer, f"<s>{prompt}</s><s>") for prompt in PROMPTS[:18]]
    pairs = zip(PROMPTS, answers + [f"other {i}" for i in range(6)], strict=True)
    records = ({"prompt": prompt, "answer": answer} for prompt, answer in pairs)
    return write(tmp_path_factory.mktemp("tasks") / "<b>,\x1b.jsonl", records)


@pytest.fixture
def compare(run, folder, questions, short_timings):
    def compare(*arguments, tasks=questions, source=folder):
        status, out, err = run("compare", source, *arguments, "--tasks", tasks, *QUICK)
        assert status == 0, err
        if "--json" not in arguments:
            return out
        return {row["name"]: row["tasks"][0] for row in json.loads(out)["rows"]}

    return compare


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_accuracy_is_that_of_transformers_own_replies(compare, folder, questions, stream):
    model = fb.quantize_model(fb.load_model(folder), "int3", "nearest")
    fb.save_model(model, "saved")
    rows = compare("float32", "saved", stream, "--json")
    assert (rows["float32"]["accuracy"], rows["float32"]["flipped"]) == (0.75, 0)
    assert rows["float32"]["verdict"] == "too few to tell"
    said = {x: greedy(model, byte_tokenizer(), f"<s>{x}</s><s>") for x in PROMPTS[:18]}
    asked = read_questions(questions).questions[:18]
    lost = {x.prompt: said[x.prompt] for x in asked if [said[x.prompt]] != x.accepted}
    found = rows["saved"]
    assert {flip["question"]: flip["quantized"] for flip in found["lost"]} == lost
    assert found["difference"] == -found["flipped"] == -len(lost) / 24
    assert (found["original_accuracy"], found["verdict"]) == (0.75, "worse")


def test_a_recipe_and_a_gguf_file_answer_too(compare, folder, run):
    fb.Recipe("int2").save("two.toml")
    options = "--to", "gguf", "--weights", "int8", "--method", "nearest", "--max-tokens", 50
    assert run("quantize", folder, "-o", "eight.gguf", *options)[0] == 0
    rows = compare("two.toml", "eight.gguf", "--json")
    assert rows["two.toml"]["accuracy"] < 0.2 < 0.5 < rows["eight.gguf"]["accuracy"]


def test_the_screen_and_the_page_keep_text_as_text(compare, tmp_path):
    screen = compare("float32", "int2", "--html", "page.html", "--task-limit", 20)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for fact in "20 of 24 examples", "95% interval", "worse", "raise --task-limit", "cut off":
        assert fact in screen
        assert fact in page
    assert r"<b>,\x1b.jsonl" in screen
    assert r"&lt;img src=x&gt;\x1b[2J" in page
    assert not any(raw in page for raw in ("<img", "<b>", "\x1b"))


def test_a_base_model_goes_on_from_a_prompt_and_is_asked_a_question(compare, folder, tmp_path):
    model, tokenizer = fb.load_model(folder), byte_tokenizer()
    records = [
        {"prompt": "One, two,", "answer": greedy(model, tokenizer, "One, two,")},
        {"question": "Why?", "answer": greedy(model, tokenizer, "Question: Why?\nAnswer:")},
    ]
    file = write(tmp_path / "base.jsonl", records)
    found = compare("float32", "--no-task-chat", "--json", tasks=file)["float32"]
    assert (found["accuracy"], found["chat_template"]) == (1, False)


def test_an_original_that_does_not_fit_leaves_the_accuracy_unpaired(compare, monkeypatch):
    monkeypatch.setattr(whole_original, "memory_limit", lambda: 1000)
    found = compare("float32", "--json")["float32"]
    assert (found["accuracy"], found["difference"], found["interval"]) == (0.75, None, None)
    assert "does not fit in memory" in compare("float32", "--html", "page.html")


def test_quantize_gives_what_compare_does(compare, quantize, folder, questions):
    options = "--weights", "int3", "--tasks", questions, "--stream", *QUICK
    (found,) = quantize(*options, "--json", source=folder)["tasks"]
    assert found == compare("out", "--json")["out"]
    opening = " ".join(
        quantize(*options, "--overwrite", source=folder).partition("Role")[0].split()
    )
    assert f"{found['accuracy']:.1%} right on 24 examples, against the original's 75.0%" in opening
    assert "\x1b" not in opening


@pytest.mark.parametrize(("failure", "expected"), [(MemoryError, 1), (KeyboardInterrupt, 130)])
def test_a_failure_in_the_tasks_leaves_the_model_and_its_report(
    run, folder, questions, monkeypatch, short_timings, failure, expected
):
    monkeypatch.setattr(QuestionTask, "graded", mock.Mock(side_effect=failure))
    status, out, _ = run("quantize", folder, "-o", "out", "--tasks", questions, *QUICK)
    assert (status, "smaller" in out, "did not finish" in out) == (expected, True, True)
    assert isinstance(fb.load_model("out").lm_head.weight, fb.Tensor)


def test_the_original_answers_exactly_and_in_batches(folder):
    source_model = SourceModel(str(folder), SampleOptions().read(), "nearest", "cpu", True)
    model = whole_original.WholeOriginal(source_model).on_kernels(source_model.open())
    assert isinstance(graph_runner(model), GraphRunner)
    assert model.lm_head.weight.storage_dtype == fb.bfloat16
    torch.testing.assert_close(logits(model), logits(fb.load_model(folder)), atol=1e-4, rtol=0)


def test_continuations_are_scored_in_batches_after_one_pass_over_their_prompt(monkeypatch):
    model, passes, real = fb.quantize_model(tiny_model(), "int8", "nearest"), [], GraphRunner.run
    prompt, endings = token_ids(80).tolist(), [[1, 2, 3], [4], [5, 6], [7, 8]]
    settings = Settings(0, logprobs=0, scores_prompt=True, first_scored=len(prompt))
    requests = [(prompt + ending, settings) for ending in endings]
    fb.generate(model, token_ids(1, 2), 1)  # The first call checks the graph, with more passes.
    monkeypatch.setattr(GraphRunner, "run", lambda *a: passes.append(len(a[1])) or real(*a))
    jobs = [*replies(model, byte_tokenizer(), requests, untracked, "")]
    assert (passes, [job.cached_tokens for job in jobs]) == ([1, 3], [0, 79, 79, 79])
    for job, ending in zip(jobs, endings, strict=True):
        with torch.no_grad():
            rows = model(torch.tensor([job.prompt])).logits[0, 79:-1].log_softmax(-1)
        expected = rows[range(len(ending)), ending].tolist()
        assert [each.logprob for each in job.prompt_scores] == pytest.approx(expected, abs=0.05)


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    records = [
        {"Question": "Two eggs?", "answer": "1 + 1 = <<1+1=2>>2\n#### 2"},
        {"instruction": "Name it.", "input": "é", "output": ["e", 0]},
    ]
    text = write(file := tmp_path / "a.jsonl", records).read_text()
    file.write_bytes(f"\n{text}  \n".replace("\n", "\r\n").encode("utf-8-sig"))
    found = [(each.prompt, each.accepted) for each in read_questions(file).questions]
    assert found == [("Two eggs?", ["2"]), ("Name it.\n\né", ["e", "0"])]


def test_every_answer_of_gsm8k_is_a_number(test_data):
    found = read_questions(test_data / "gsm8k/test.jsonl").questions
    assert [int(each.accepted[0].replace(",", "")) for each in found][:3] == [18, 3, 70000]


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("", "--tasks a.jsonl", "is empty"),
        ("{", "--tasks a.jsonl", "line 1 of a.jsonl is not one JSON value"),
        ('\n{"prompt": "a", "gold": 1}', "--tasks a.jsonl", "line 2 of a.jsonl has no answer"),
        ("[1]", "--tasks a.jsonl", "has no prompt"),
        ('{"prompt": ["a"], "answer": 1}', "--tasks a.jsonl", "must be text"),
        ('{"prompt": "a", "answer": {"b": 1}}', "--tasks a.jsonl", "a text, a number"),
        ('{"prompt": "a", "answer": 1, "choices": [1]}', "--tasks a.jsonl", "into the prompt"),
        (r'{"prompt": "\ud800", "answer": 1}', "--tasks a.jsonl", "not valid Unicode"),
        (json.dumps({"prompt": "a" * 200, "answer": 1}), "--tasks a.jsonl", "shorten it"),
        ('{"prompt": "a", "answer": 1}', "--tasks a.jsonl,b.jsonl", "b.jsonl: no such file"),
        ("", "--tasks absent.yaml", "there is no file"),
        ("", "--tasks ,", "--tasks is empty"),
        ("", "--tasks hellaswag", "pip install"),
        ("", "--task-limit 5", "need --tasks"),
    ],
)
def test_a_mistake_is_one_line(run, tiny_folder, tmp_path, monkeypatch, content, arguments, cause):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    (tmp_path / "a.jsonl").write_text(content)
    for command in ["compare"], ["quantize", "-o", "out"]:
        status, out, err = run(*command, tiny_folder, *arguments.split())
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert cause in err
    assert not (tmp_path / "out").exists()


def test_a_model_that_writes_no_text_is_refused(run, questions):
    other_model("BertModel")[0].save_pretrained("bert")
    byte_tokenizer().save_pretrained("bert")
    status, _, err = run("compare", "bert", "--tasks", questions)
    assert (status, err.count("\n"), "causal language model" in err) == (1, 1, True)
