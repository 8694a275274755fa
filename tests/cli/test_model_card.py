"""An output can be published as it is: it says what it is, and holds nothing private."""

import json
import shutil
import warnings
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from mock_hub import COMMIT, NAME, mock_hub
from odd_models import edit_json
from tiny import tiny_model

import fewbits as fb
from fewbits.checkpoints.documents import REPORT
from fewbits.checkpoints.provenance import read_provenance
from fewbits.contents.provenance import Provenance
from fewbits.gguf.file.header import entries_for
from fewbits.gguf.file.provenance import with_provenance

NEAREST = "--method", "nearest", "--weights", "int8:g32"
FRONT = """---
license: other
license_name: own-terms
license_link: LICENSE.txt
language: [en, no]
pipeline_tag: text-generation
base_model: someone/ancestor
---
The original's own words.
"""


@pytest.fixture
def source(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "secret-home/secret-model")
    (folder / "README.md").write_bytes(FRONT.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in "LICENSE.txt", "Notice", "license_key.txt":
        (folder / name).write_text(f"The text of {name}")
    return folder


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: field.contents() for key, field in fields if key.startswith("general.")}


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("fewbits", "fewbits generate ."),
        ("gguf", "llama-cli -m ./model.gguf"),
        ("compressed-tensors", "vllm serve ."),
        ("mlx", "mlx_lm.generate --model ."),
        ("float", 'transformers.LlamaForCausalLM.from_pretrained(".")'),
    ],
)
def test_each_kind_has_a_card_that_the_hub_reads(quantize, source, monkeypatch, kind, line):
    weights = "uint8:g32:offset" if kind == "mlx" else "int8:g32"
    options = "--to", kind, "--method", "nearest", "--weights", weights, "--json"
    with mock_hub(source, monkeypatch):
        printed = quantize(*options, source=NAME, output="out/")
    card, report = ModelCard.load(printed["card"]), json.loads(Path("out", REPORT).read_text())
    link = f"https://huggingface.co/{NAME}/blob/{COMMIT}/LICENSE.txt"
    assert (card.data.base_model, card.data["base_model_relation"]) == (NAME, "quantized")
    assert (card.data.license, card.data.license_link) == ("other", link)
    assert card.data.language == ["en", "no"]
    for fact in line, f"{printed['kl']:.4f}", f"fewbits quantize {NAME} -o OUT --to {kind}":
        assert fact in card.text
    assert report.get("sizes", [report])[0]["kl"] == printed["kl"]
    assert Path("out/LICENSE.txt").read_text() == "The text of LICENSE.txt"
    assert (Path("out/Notice").exists(), Path("out/license_key.txt").exists()) == (True, False)
    if kind == "gguf":
        keys, general = keys_of("out/model.gguf"), gguf.Keys.General
        assert (keys[general.NAME], keys[general.LICENSE_LINK]) == ("model", link)
        assert keys[general.BASE_MODEL_REPO_URL.format(id=0)] == f"https://huggingface.co/{NAME}"
        assert keys[general.LANGUAGES] == ["en", "no"]
        again, _ = read_provenance("out/model.gguf")
        assert (again.base_model, again.license_name) == (NAME, "own-terms")


@pytest.mark.parametrize("kind", ["fewbits", "gguf"])
def test_nothing_local_or_private_is_saved(quantize, source, kind):
    home = source.parent
    edit_json(source / "config.json", _name_or_path=str(source), cache_dir=str(home))
    edit_json(
        source / "tokenizer_config.json",
        name_or_path="secret-runs/7",
        special_tokens_map_file=r"C:\Users\secret\special_tokens_map.json",
    )
    (home / "secret-a.txt").write_text("A secret to calibrate on. " * 20)
    (home / "secret-b.txt").write_text("Another secret, to measure on. " * 5)
    (home / "secret-c.toml").write_text('# secret\nembeddings = "int8:g32"\n')
    rows = ({"prompt": f"secret {i}", "answer": letter} for i, letter in enumerate("ox"))
    (home / "secret-d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = map(home.joinpath, ("secret-a.txt", "secret-b.txt", "secret-c.toml", "secret-d.jsonl"))
    flags = "--calibration", "--text", "--recipe", "--tasks"
    options = [f"{flag}={file}" for flag, file in zip(flags, files, strict=True)]
    output = home / "secret-out"
    options += "--to", kind, "--size", "100kB,120kB", "--task-tokens", 2, "--effort", "quick"
    quantize(*options, source=source, output=output)
    for path in filter(Path.is_file, output.rglob("*")):
        assert b"secret" not in path.name.encode() + path.read_bytes(), path
    card = ModelCard.load(output / "README.md")
    assert (card.data.base_model, card.data.license_link) == (None, "LICENSE.txt")
    assert "--text TEXT_FILE" in card.text
    assert "Task 1: " in card.text


def test_the_originals_text_stays_text(source, tmp_path):
    name = "x\n---\n# <script>a</script> [b](c) *d* `e` _f_ | \x1b"
    (source / "README.md").write_text(f"---\nlicense_name: {json.dumps(name)}\n---\n")
    fb.save_model(fb.quantize_model(fb.load_model(source), "int8", "nearest"), tmp_path / "out")
    card, line = ModelCard.load(tmp_path / "out/README.md"), " ".join(name[:-2].split())
    assert card.data.license_name == line
    parts = MarkdownIt().parse(card.text)[-2].children
    assert [part.type for part in parts] == ["text"]
    assert line in parts[0].content


def test_a_card_that_is_not_yaml_is_named(source):
    (source / "README.md").write_text("---\nlicense: [\n---\n")
    with pytest.warns(UserWarning, match="README.md is not YAML"):
        assert read_provenance(str(source))[0].license is None


def test_edits_load_and_the_users_own_files_stay(quantize, source):
    out = Path("out")
    quantize(*NEAREST, "--base-model", NAME, source=source)
    edited = (out / "README.md").read_text().replace("quantized", "QUANTIZED")
    for name, text in ("README.md", edited), ("Notice", "mine"), (REPORT, "{"):
        (out / name).write_text(text)
    (out / "LICENSE.txt").unlink()
    with warnings.catch_warnings(action="error"):
        fb.load_model(out)
    quantize(*NEAREST, "--overwrite", source=source)
    assert (out / "README.md.bak").read_text() == edited

    (own := Path("own")).mkdir()
    for name in "README.md", "Notice":
        (own / name).write_text("mine")
    for _ in range(2):
        screen = quantize(*NEAREST, "--to", "gguf", "--overwrite", source=source, output=own)
    assert "own/README.fewbits.md" in screen
    assert (own / "README.md").read_text() == (own / "Notice").read_text() == "mine"
    assert (own / "Notice.fewbits").read_text() == "The text of Notice"
    assert not [*own.glob("*.bak")]


def test_the_originals_licence_is_not_lost_behind_the_users(source):
    (source / "LICENSE.fewbits.txt").write_text("The original's")
    licences = read_provenance(str(source))[1]
    assert {b"The original's", b"The text of LICENSE.txt"} <= {*licences.values()}


def test_saving_again_leaves_no_stale_report(quantize, source):
    quantize(*NEAREST, "--base-model", NAME, source=source)
    model = fb.load_model("out")
    model.save_pretrained(shutil.copytree("out", "other"))
    fb.save_model(model, "out", overwrite=True)
    card = ModelCard.load("out/README.md")
    assert (card.data.base_model, card.data.license) == (NAME, "other")
    assert "not measured" in card.text
    assert not Path("other/README.md").exists()
    for folder in map(Path, ("out", "other")):
        assert ((folder / REPORT).exists(), (folder / "Notice").exists()) == (False, True)


def test_a_model_built_in_memory_claims_nothing(tmp_path):
    fb.save_model(fb.quantize_model(tiny_model(), "int8", "nearest"), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.license) == (None, None)
    assert "No licence was found" in card.text


@pytest.mark.parametrize(
    ("before", "name", "after"),
    [({}, "Phi-3-mini", "Phi 3-mini"), ({"general.name": "Phi3"}, "mine", "mine (Phi3)")],
)
def test_a_name_never_changes_how_llama_cpp_tokenizes(before, name, after):
    entries = with_provenance(entries_for(before), Provenance(name))
    assert entries.items() >= entries_for({"general.name": after}).items()


@pytest.mark.parametrize("kind", ["fewbits", "compressed-tensors", "mlx", "float", "gguf"])
def test_a_conversion_keeps_the_original_and_the_licence_but_not_the_report(
    quantize, run, source, kind
):
    quantize(*NEAREST, "--base-model", "org/original", source=source, output="secret-input")
    output = Path("new.gguf" if kind == "gguf" else "new")
    status, _, err = run("convert", "secret-input", "--to", kind, "-o", output, "--requantize")
    assert status == 0, err
    if kind == "gguf":
        keys = keys_of(output)
        assert keys["general.base_model.0.name"] == "original"
        assert keys["general.license.name"] == "own-terms"
        text = keys["general.description"]
    else:
        card = ModelCard.load(output / "README.md")
        assert (card.data.base_model, card.data.license_name) == ("org/original", "own-terms")
        assert (output / "LICENSE.txt").read_text() == "The text of LICENSE.txt"
        assert "kl" not in json.loads((output / REPORT).read_text())
        text = card.content
    assert f"fewbits convert SOURCE -o OUT --to {kind}" in text
    assert "secret" not in text
