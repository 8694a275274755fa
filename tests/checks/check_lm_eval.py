"""lm-evaluation-harness scores a model alike in process and through the server."""

import json

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from served import KEY, served

import fewbits as fb

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": [*CAPITALS.values()],
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_both_ways_agree(tmp_path, monkeypatch):
    rows = ({"land": k, "city": v, "index": i} for i, (k, v) in enumerate(CAPITALS.items()))
    (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    common |= {"test_split": "test", "doc_to_text": "The capital of {{land}} is"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    original, folder = fb.load_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "model"
    fb.save_model(fb.quantize_model(original, "int8:g32", "nearest"), folder)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    options = {"tasks": [*TASKS], "task_manager": manager, "bootstrap_iters": 0}

    here = lm_eval.simple_evaluate(HFLM(fb.load_model(folder), tokenizer=str(folder)), **options)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with served(folder) as server:
        arguments = {"model": str(folder), "base_url": f"{server.client.base_url}completions"}
        there = lm_eval.simple_evaluate(
            "local-completions", arguments | {"num_concurrent": 4}, **options
        )

    def answers(result, task):
        return [answer for sample in result["samples"][task] for answer in sample["filtered_resps"]]

    assert here["results"]["choice"]["acc,none"] == there["results"]["choice"]["acc,none"] == 1
    assert answers(there, "writing") == answers(here, "writing")
    ours, theirs = ([logprob for logprob, _ in answers(each, "choice")] for each in (there, here))
    assert ours == pytest.approx(theirs, abs=1e-3)
