"""`org/repo@REVISION` and `org/repo:Q4_K_M`, with the hub's real client and a hub on localhost."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from mock_hub import COMMIT, NAME, mock_hub
from strangers import split
from tiny import logits, tiny_model
from vision_models import save_tiny_vlm

import fewbits as fb
from fewbits.checkpoints import gguf_names
from fewbits.checkpoints.embedding import read_pipeline
from fewbits.checkpoints.hub import parse
from fewbits.checkpoints.images import load_processor
from fewbits.checkpoints.sources import located, open_gguf
from fewbits.cli.main import main
from fewbits.gguf.file import reader
from fewbits.models import load

OTHER = "b" * 40
QUICK = "--method", "nearest", "--max-tokens", 64
Q8, Q4 = f"{NAME}:Q8_0", f"{NAME}:Q4_0"
FILES = """
    m-Q4_K_M.gguf m-IQ4_K_M.gguf m-UD-Q4_K_XL.gguf m.BF16.gguf mmproj-m-F16.gguf m_q4_0_4_4.gguf
    m-f16-q5_k_m-imat.gguf Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf a/m-Q6_K.gguf
    b/m-Q6_K.gguf Qwen3-plain.gguf imatrix.gguf Q2_K.txt
""".split()  # noqa: SIM905


@pytest.fixture
def hub(tmp_path, tiny_folder, monkeypatch):
    """The main branch has a model, and `refs/pr/1` has another in every file."""
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    model = tiny_model(initializer_range=0.3, rms_norm_eps=1e-3)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(other)
    (other / "chat_template.jinja").write_text("{{ messages[0].content }} of the pull request")
    for junk in "pytorch_model.bin", "tokenizer.pt", "m-Q8_0.gguf", "model.onnx":
        (other / junk).write_text("junk")
    with mock_hub(shutil.copytree(tiny_folder, tmp_path / "remote"), monkeypatch) as state:
        state.revisions["refs/pr/1"], state.other = (OTHER, other), other
        yield state


@pytest.fixture(scope="module")
def gguf_folder(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("ggufs")
    for kind, weights in ("Q8_0", "int8:g32"), ("Q4_0", "int4:g32"):
        options = "--to", "gguf", "--weights", weights, "-o", folder / f"m-{kind}.gguf", *QUICK
        assert main(["quantize", *map(str, (tiny_folder, *options))]) == 0
    (folder / "Q4_0").mkdir()
    split(folder / "m-Q4_0.gguf", folder / "Q4_0" / "m-Q4_0")
    (folder / "m-Q4_0.gguf").unlink()
    (folder / "config.json").write_text('{"model_type": "llama"}')  # Many have such a stub.
    return folder


@pytest.fixture
def ggufs(tmp_path, gguf_folder, monkeypatch):
    with mock_hub(shutil.copytree(gguf_folder, tmp_path / "remote"), monkeypatch) as state:
        yield state


def succeeds(result):
    status, out, err = result
    assert status == 0, err
    assert "hub-cache" not in out + err
    return out


def refusal(result):
    status, _, err = result
    assert (status, err.count("\n")) == (1, 1), err
    assert "hub-cache" not in err
    return err


def holds_no_cache_path(folder):
    return not any(b"hub-cache" in x.read_bytes() for x in Path(folder).rglob("*") if x.is_file())


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpt2", ("gpt2", "main", None)),
        ("o/r@refs/pr/1", ("o/r", "refs/pr/1", None)),
        ("o/r@v1.0:sub/m.gguf", ("o/r", "v1.0", "sub/m.gguf")),
        ("o/r:Q4_K_M@a/b", ("o/r", "a/b", "Q4_K_M")),
        ("hf.co/o/r:q4_k_m", ("o/r", "main", "q4_k_m")),
        ("https://huggingface.co/o/r", ("o/r", "main", None)),
        *((x, None) for x in ("o/r@", "o/r@../x", "./o@1", "a/b/c:Q8_0", "C:\\m.gguf", "C:/m")),
    ],
)
def test_the_parts_of_a_name(text, parts):
    assert parse(text) == parts


def test_which_file_a_choice_means():
    files = gguf_names.whole_files(FILES)
    expected = {
        "q4_k_m": ["m-Q4_K_M.gguf"],
        "UD-Q4_K_XL": ["m-UD-Q4_K_XL.gguf"],
        "bf16": ["m.BF16.gguf"],
        "Q5_K_M": ["m-f16-q5_k_m-imat.gguf"],
        "Q6_K": ["a/m-Q6_K.gguf", "b/m-Q6_K.gguf"],
        "b/m-Q6_K.gguf": ["b/m-Q6_K.gguf"],
        "qwen3-plain.gguf": ["Qwen3-plain.gguf"],
    }
    expected |= {x: [FILES[7]] for x in ("Q8_0", "m-00002-of-00002.gguf", "Q8_0/m.gguf")}
    expected |= {x: [] for x in ("Q4_K", "Q4_K_XL", "F16", "Q4_0", "Q2_K", "K_M")}
    assert {choice: gguf_names.matching(files, choice) for choice in expected} == expected
    offered = gguf_names.choices(files)
    assert len(offered) == len(files) - 2  # The projector and the imatrix are no models.
    assert all(len(gguf_names.matching(files, choice)) == 1 for choice in offered)


def test_every_file_comes_from_the_commit_that_was_loaded(hub, tmp_path):
    fb.load_model(NAME)
    hub.requests.clear()
    model = fb.load_model(name := f"{NAME}@refs/pr/1")
    assert torch.equal(logits(model), logits(fb.load_model(hub.other)))
    assert (type(model.name_or_path), model.name_or_path) == (str, name)
    hub.revisions |= {"refs/pr/1": (COMMIT, hub.folder), "old": (OTHER, hub.other)}
    fb.save_model(fb.quantize_model(model, method="nearest"), out := tmp_path / "out")
    assert "pull request" in (out / "chat_template.jinja").read_text()
    assert json.loads((out / "generation_config.json").read_text())["max_new_tokens"] == 7
    assert all(f"/resolve/{OTHER}/" in path for path in hub.requests[1:])
    assert not any((hub.other / x).read_bytes() == b"junk" for x in hub.sent)
    assert holds_no_cache_path(out)
    hub.go_offline()
    for each in name, f"{NAME}@{OTHER}":
        assert fb.load_model(each).config.rms_norm_eps == 1e-3


@pytest.mark.parametrize(
    "command",
    [
        ("quantize", "-o", "out", *QUICK),
        ("quantize", "-o", "out", "--stream", "--to", "gguf", "--weights", "int8", *QUICK),
        ("convert", "--to", "float", "-o", "out"),
        ("inspect",),
        ("estimate",),
    ],
)
def test_a_command_resolves_a_revision_once(hub, run, command):
    name = f"hf.co/{NAME}@refs/pr/1"
    assert name in succeeds(run(command[0], name, *command[1:], "--json"))
    assert all(f"/resolve/{OTHER}/" in path for path in hub.requests[1:])
    assert ("model.safetensors" in hub.sent) == ("-o" in command)
    assert holds_no_cache_path("out")
    assert not Path("out").is_file() or b"hub-cache" not in Path("out").read_bytes()


def test_an_embedders_modules_come_from_the_revision(hub):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{k}"} for x, k in kinds.items()]
    (hub.other / "modules.json").write_text(json.dumps(modules))
    (hub.other / "1_Pooling").mkdir()
    (hub.other / "1_Pooling" / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    assert read_pipeline(located(f"{NAME}@refs/pr/1")) == read_pipeline(hub.other) is not None
    assert read_pipeline(located(NAME)) is None


def test_a_processor_comes_from_the_revision(hub, tmp_path):
    save_tiny_vlm(folder := tmp_path / "vlm")
    hub.revisions["vision/next"] = "c" * 40, folder
    found, expected = load_processor(f"{NAME}@vision/next"), load_processor(folder)
    assert found.image_processor.to_dict() == expected.image_processor.to_dict()
    assert found.chat_template == expected.chat_template
    assert "model.safetensors" not in hub.sent


def test_a_path_stays_a_path(hub, run, tiny_folder):
    name = f"{NAME}@v1" if sys.platform == "win32" else f"{NAME}@v1:Q8_0"
    shutil.copytree(tiny_folder, name)
    succeeds(run("inspect", name))
    assert "there is no file" in refusal(run("inspect", "models/m@1.gguf"))
    assert not hub.requests


def test_only_the_chosen_file_is_downloaded(ggufs, run):
    parts = sorted((ggufs.folder / "Q4_0").iterdir())
    assert torch.equal(logits(fb.load_model(Q4.lower())), logits(fb.load_model(parts[0])))
    assert ggufs.sent == [f"Q4_0/{part.name}" for part in parts]
    ggufs.is_down = True
    assert Q4 in succeeds(run("convert", Q4, "--to", "fewbits", "-o", "out"))
    assert holds_no_cache_path("out")
    assert f"use what the cache has: {Q4}" in refusal(run("inspect", Q8))


def test_a_file_from_before_the_branch_moved_is_named_when_offline(ggufs, run):
    fb.load_model(Q8)
    ggufs.commit = OTHER
    fb.load_model(Q4)
    ggufs.go_offline()
    pinned = f"{NAME}@{COMMIT}:Q8_0"
    assert pinned in refusal(run("inspect", Q8))
    succeeds(run("inspect", pinned))


def test_headers_serve_until_weights_are_needed(ggufs, run, monkeypatch):
    monkeypatch.setattr(reader, "_FIRST_READ", 1024)
    local = ggufs.folder / "m-Q8_0.gguf"
    for command, *options in ("inspect", "--tensors"), ("estimate", "--weights", "int4"):
        remote = succeeds(run(command, Q8, *options, "--json"))
        assert remote.replace(Q8, "") == run(command, local, *options, "--json")[1].replace(
            json.dumps(str(local))[1:-1], ""
        )
    assert f"{Q8} is already quantized" in refusal(run("quantize", Q8, "-o", "out"))
    assert "already quantized" in refusal(run("generate", Q8, "Hi", "--weights", "int4"))
    assert not ggufs.sent
    assert ggufs.ranged < local.stat().st_size / 4


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_tensor_is_read_by_range(ggufs, has_ranges):
    ggufs.has_ranges, name = has_ranges, "output_norm.weight"
    local = open_gguf(ggufs.folder / "m-Q8_0.gguf")
    assert open_gguf(located(Q8)).fetch(name).tolist() == local.fetch(name).tolist()
    assert not ggufs.cache.exists()


def test_candidates_and_like(ggufs, run, tiny_folder):
    report = succeeds(run("compare", tiny_folder, f"{NAME}:m-Q8_0.gguf", *QUICK, "--json"))
    assert f"{NAME}:m-Q8_0.gguf" in report
    succeeds(run("quantize", tiny_folder, "--like", Q4, "--weights", "int8", "-o", "o", *QUICK))
    assert len(ggufs.sent) == 1 + len([*(ggufs.folder / "Q4_0").iterdir()])


def test_the_start_cache_keeps_types_and_revisions_apart(ggufs, run):
    def start(*arguments):
        with mock.patch.object(load, "load_model", wraps=load.load_model) as loads:
            return succeeds(run("generate", *arguments, *options)), loads.called

    options = "Hi", "--max-new-tokens", "4", "--temperature", "0"
    ggufs.revisions["v1"] = OTHER, ggufs.folder
    starts = (Q8,), (f"{NAME}@v1:Q8_0",), (Q4, "--draft", Q8)
    first = [start(*each) for each in starts]
    assert all(has_loaded for _, has_loaded in first)
    assert [start(*each) for each in starts] == [(text, False) for text, _ in first]
    code = """if True:
        import sys
        from fewbits.cli.main import main
        sys.exit(main(sys.argv[1:]) or bool({"torch", "transformers"} & sys.modules.keys()))
    """
    ggufs.requests.clear()
    subprocess.run([sys.executable, "-c", code, "generate", Q8, *options], check=True)
    assert sum(NAME in path for path in ggufs.requests) == 1  # The hub's client has its own too.


def test_mistakes(ggufs, run):
    (ggufs.folder / "n-q8_0.gguf").touch()
    (ggufs.folder / "m-Q2_K-00001-of-00002.gguf").touch()
    ggufs.refusals["m-Q8_0.gguf"] = 401, "GatedRepo"
    causes = {
        NAME: f"holds GGUF files; choose among Q2_K, Q4_0, m-Q8_0.gguf, n-q8_0.gguf, as in {NAME}:",
        f"{NAME}:Q4": "has no GGUF file for Q4; choose among Q2_K, Q4_0",
        Q8: "matches several files: m-Q8_0.gguf, n-q8_0.gguf",
        f"{NAME}:Q2_K": "lacks some parts",
        f"{NAME}:m-Q8_0.gguf": "is gated",
        f"{NAME}@v9:Q4_0": "no such branch, tag or commit",
        f"{NAME}s:Q4_0": "no such model",
        f"{NAME}@": "org/repo@REVISION",
    }
    for name, cause in causes.items():
        assert cause in refusal(run("inspect", name))
    shutil.rmtree(ggufs.folder / "Q4_0")
    for path in ggufs.folder.glob("*.gguf"):
        path.unlink()
    assert "leave out :Q4_0" in refusal(run("inspect", Q4))
    assert not ggufs.sent
