import json
from html.parser import HTMLParser

import pytest
from tiny import save_tiny_model, tiny_model, token_ids

import fewbits as fb
from fewbits.evaluation.loss_attribution import lossy_layers
from fewbits.evaluation.report import Report
from fewbits.evaluation.throughput import ThroughputTest, TimedRun
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.quantization.sensitivity import measure_sensitivity
from fewbits.quantization.statistics import Calibration
from fewbits.workflows.compare import Row, mark_beaten

SHORT = "--max-tokens", 200, "--calibration-tokens", 1024


@pytest.fixture
def compare(run, tiny_folder):
    def compare(*arguments):
        status, out, err = run("compare", tiny_folder, *arguments, *SHORT)
        assert status == 0, err
        return {r["name"]: r for r in json.loads(out)["rows"]} if "--json" in arguments else out

    return compare


def test_the_usual_types_lose_in_the_order_of_their_precision(compare):
    rows = compare("--json")
    assert [*rows] == [
        "float32", "tf32", "bf16", "fp16", "e4m3", "e5m2", "int8", "int4", "nf4", "mxfp4",
    ]  # fmt: skip
    losses = [rows[name]["kl"] for name in ("float32", "tf32", "int8", "e4m3", "e5m2", "mxfp4")]
    assert losses == sorted(set(losses))
    assert rows["float32"]["bits_per_weight"] == pytest.approx(32, rel=0.01)
    assert all(row["tokens_per_second"] > 0 for row in rows.values())


def test_a_format_a_recipe_and_a_folder_agree_with_quantize(compare, quantize):
    made = quantize("--json", "--weights", "nf4")
    rows = compare("nf4", "out/recipe.toml", "out", "--method", "gptq", "--json")
    assert [row["kl"] for row in rows.values()] == 3 * [pytest.approx(made["kl"], rel=1e-4)]
    assert len({row["bytes"] for row in rows.values()}) == 1


def test_the_screen(compare):
    screen = compare("int4", "int8")
    for fact in "Size", "KL", "Perplexity", "Top-1", "Decode", "int4", "int8", "--method search":
        assert fact in screen


def test_the_screen_says_beaten_by_only_if_a_row_is(compare, monkeypatch):
    monkeypatch.setattr(ThroughputTest, "run", lambda *_: TimedRun("", 10, 400))
    # The model is stored in bfloat16, so float32 is larger and no closer.
    assert "Beaten by" in compare("bf16", "float32")
    assert "Beaten by" not in compare("int4")


def test_only_what_wins_in_nothing_is_marked():
    facts = {
        "small": (50, 0.1, 100), "close": (100, 0.01, 100), "fast": (100, 0.1, 200),
        "large": (100, 0.1, 100), "a hair slower": (50, 0.1, 95),
    }  # fmt: skip
    rows = [
        Row(name, size, 0, Report(kl=kl), TimedRun(tokens_per_second=speed), "")
        for name, (size, kl, speed) in facts.items()
    ]
    assert {row.name: row.beaten_by for row in mark_beaten(rows) if row.beaten_by} == {
        "large": "small"
    }


def test_the_layer_that_loses_most_is_found():
    original, name = FloatModel(tiny_model()), "model.layers.1.mlp.up_proj"
    model = fb.quantize_model(tiny_model(), fb.Recipe("int8", overrides={name: "int3"}))
    samples = measure_sensitivity(
        Calibration(original, [token_ids(4, 64)], RunContext()), False
    ).samples
    worst = lossy_layers(model, original, samples)[0]
    assert (worst.name, worst.format) == (name, "int3:g32")
    assert worst.share > 0.9


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_and_users_text_stays_text(compare, tmp_path):
    name = "<img src=x>$a$&.toml"
    fb.Recipe("int3").save(tmp_path / name)
    (tmp_path / "<i>.txt").write_text("<script>" * 40)
    compare(name, "int8", "bf16", "--text", "<i>.txt", "--html", "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "svg" in page.tags
    assert not page.tags & {"img", "script", "i"}
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for fact in name, "<script>", "Loss against size", "Speed", "model.layers.", "changed most":
        assert fact in page.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in4", "did you mean 'int4'"),
        ("absent.toml", "no such file"),
        ("gpt2", "other layers"),
        ("--html taken.html", "--overwrite"),
        ("--html gpt2", "is a folder"),
    ],
)
def test_a_mistake_is_one_line(run, tiny_folder, tmp_path, arguments, cause):
    (tmp_path / "taken.html").write_text("mine")
    save_tiny_model(tmp_path / "gpt2", "gpt2")
    status, out, err = run("compare", tiny_folder, *arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert (tmp_path / "taken.html").read_text() == "mine"
