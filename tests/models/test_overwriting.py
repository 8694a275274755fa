"""Overwriting replaces only what fewbits wrote, and a kill at any step leaves a whole model."""

import errno
import os
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from odd_models import edit_json, save
from tiny import byte_tokenizer, logits, tiny_model

import fewbits as fb
import fewbits.hf
from fewbits.checkpoints.documents import REPORT
from fewbits.checkpoints.integrity import MANIFEST
from fewbits.checkpoints.outputs import card_in
from fewbits.execution.run_context import RunContext, journal_of, resumable

FIXTURES = Path(__file__).parents[1] / "fixtures"
USERS = {
    ".git/HEAD": b"ref",
    "README.md": b"notes",
    "tokenizer_notes.md": b"more notes",
    "calibration.safetensors": b"inputs",
    "runs/1/model.safetensors": b"another model",
    "1_Pooling/notes.txt": b"nested",
}
STEPS = "rename", "replace", "unlink", "link", "mkdir", "rmdir", "chmod"


@pytest.fixture(scope="module")
def old():
    return fb.quantize_model(tiny_model("qwen2"), "int8", "nearest")


@pytest.fixture(scope="module")
def new():
    return fb.quantize_model(tiny_model(), "int4", "nearest")


def tokenizer(template):
    made = byte_tokenizer()
    made.chat_template = template
    return made


def add(folder, files=USERS):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def model_files(folder):
    """Leaves out our card, whose name yields to the user's, and the files that have timings."""
    varying = card_in(folder).name, REPORT, MANIFEST
    return {name: data for name, data in contents(folder).items() if name not in varying}


def is_same(folder, model):
    return torch.equal(logits(fb.load_model(folder)), logits(model))


@pytest.mark.parametrize("kind", ["fewbits", "compressed-tensors", "float"])
def test_the_commands_keep_the_users_files(quantize, run, tmp_path, kind):
    options = "--to", kind, "--method", "nearest"
    quantize(*options, "--weights", "int8")
    add(tmp_path / "out")
    quantize(*options, "--overwrite")
    quantize(*options, output="fresh")
    assert model_files(tmp_path / "out") == model_files(tmp_path / "fresh") | USERS
    assert run("convert", "fresh", "--to", kind, "-o", "out", "--overwrite")[0] == 0
    assert contents(tmp_path / "out").items() >= USERS.items()
    assert not (tmp_path / "out/recipe.toml").exists()


@pytest.mark.parametrize("name", ["version-1/model", "version-1/more/sharded", "version-2/model"])
def test_a_model_without_a_manifest_is_replaced_alone(new, tmp_path, name):
    folder = add(shutil.copytree(FIXTURES / name, tmp_path / "out", copy_function=shutil.copy))
    fb.save_model(new, folder, overwrite=True)
    fb.save_model(new, tmp_path / "fresh")
    assert model_files(folder) == model_files(tmp_path / "fresh") | USERS


def test_what_may_be_the_users_in_such_a_model_is_set_aside(new, tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1/model", tmp_path / "out")
    add(folder, {"chat_template.jinja": b"the old model's"})
    os.utime(folder / "model.safetensors", (0, 0))  # So its settings were edited long after it.
    before = contents(folder)
    with pytest.warns(UserWarning, match="kept as"):
        fb.save_model(new, folder, overwrite=True)
    for name in "chat_template.jinja", "config.json":
        assert contents(folder)[f"{name}.bak"] == before[name]
    assert not (folder / "chat_template.jinja").exists()


def test_edits_load_and_outlive_overwriting(old, new, tmp_path):
    fb.save_model(old, tmp_path, tokenizer=tokenizer("old"))
    edit_json(tmp_path / "config.json", max_position_embeddings=999)
    edit_json(tmp_path / "generation_config.json", max_new_tokens=7)
    add(tmp_path, {"chat_template.jinja": b"mine", "config.json.bak": b"earlier"})
    with warnings.catch_warnings(action="error"):
        assert fb.load_model(tmp_path).generation_config.max_new_tokens == 7
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="kept as") as caught:
        fb.save_model(new, tmp_path, tokenizer=tokenizer("newer"), overwrite=True)
    assert {k: x for k, x in contents(tmp_path).items() if k.endswith(".bak")} == {
        "config.json.bak": b"earlier",
        "config.json.2.bak": before["config.json"],
        "generation_config.json.bak": before["generation_config.json"],
        "chat_template.jinja.bak": b"mine",
    }
    assert len(caught) == 3
    assert is_same(tmp_path, new)


def test_a_users_file_or_folder_with_one_of_our_names_is_set_aside(old, new, tmp_path):
    fb.save_model(old, tmp_path)
    add(tmp_path, {"chat_template.jinja": b"mine", "tokenizer.json/notes": b"odd"})
    with pytest.warns(UserWarning, match="kept as"):
        fb.save_model(new, tmp_path, tokenizer=tokenizer("new"), overwrite=True)
    after = contents(tmp_path)
    assert (after["chat_template.jinja.bak"], after["chat_template.jinja"]) == (b"mine", b"new")
    assert after["tokenizer.json.bak/notes"] == b"odd"


def test_saving_in_place_does_not_make_the_users_files_ours(old, new, tmp_path, monkeypatch):
    fb.save_model(old, tmp_path, tokenizer=tokenizer("old"))
    monkeypatch.chdir(add(tmp_path))
    before = {name: data for name, data in contents(Path()).items() if name != MANIFEST}
    fb.save_model(fb.load_model("."), ".", overwrite=True)
    assert model_files(Path()) == before
    fb.save_model(new, ".", overwrite=True)
    assert contents(Path()).keys() - USERS.keys() == {
        "config.json", "generation_config.json", "model.safetensors", MANIFEST, "README.fewbits.md",
    }  # fmt: skip
    assert contents(Path()).items() >= USERS.items()


def test_nothing_is_written_through_a_link_within_the_folder(old, tmp_path):
    source = add(save(tiny_model(), tmp_path / "source"), {"language_model/attrs.json": b"{}"})
    model = fb.quantize_model(fb.load_model(source), "int4", "nearest")
    fb.save_model(old, out := tmp_path / "out")
    elsewhere = add(tmp_path / "elsewhere", {"attrs.json": b"mine"})
    (out / "model.safetensors").rename(elsewhere / "weights")
    (out / "model.safetensors").symlink_to(elsewhere / "weights")
    (out / "language_model").symlink_to(elsewhere)
    (tmp_path / "link").symlink_to(out)
    before = contents(elsewhere)
    with pytest.warns(UserWarning, match=r"kept as language_model\.bak"):
        fb.save_model(model, tmp_path / "link", overwrite=True)
    assert contents(elsewhere) == before
    assert (tmp_path / "link").is_symlink()
    assert is_same(out, model)


@pytest.mark.parametrize("name", ["config.json", MANIFEST, "model.safetensors"])
@pytest.mark.filterwarnings("ignore:.*kept as")
def test_overwriting_mends_a_damaged_model(old, new, tmp_path, name):
    fb.save_model(old, tmp_path)
    add(tmp_path, USERS | {name: b""})
    fb.save_model(new, tmp_path, overwrite=True)
    assert is_same(tmp_path, new)
    assert contents(tmp_path).items() >= USERS.items()


def test_a_manifest_cannot_name_a_file_outside_its_folder(old, new, tmp_path):
    fb.save_model(old, tmp_path / "out")
    fb.save_model(old, tmp_path / "other")
    manifest = tmp_path / "out" / MANIFEST
    manifest.write_text(manifest.read_text().replace('"config.json"', '"../other/config.json"'))
    with pytest.warns(UserWarning, match="kept as"):
        fb.save_model(new, tmp_path / "out", overwrite=True)
    assert is_same(tmp_path / "other", old)


def test_save_pretrained_takes_only_the_earlier_weights(old, new, tmp_path):
    fb.save_model(old, tmp_path, tokenizer=tokenizer("kept"))
    add(tmp_path)
    for model, size in (new, "20KB"), (old, "50KB"), (new, "1GB"):
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert is_same(tmp_path, model)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert contents(tmp_path).items() >= (USERS | {"chat_template.jinja": b"kept"}).items()


def before_each_step(monkeypatch, action):
    """Calls `action` before each change to the file system, apart from its own."""
    busy = threading.Lock()

    def wrapped(real):
        def step(*args, **kwargs):
            if busy.acquire(blocking=False):
                try:
                    action()
                finally:
                    busy.release()
            return real(*args, **kwargs)

        return step

    for name in STEPS:
        monkeypatch.setattr(os, name, wrapped(getattr(os, name)))


def states_during(work, root, monkeypatch):
    """Returns a copy of `root` for each state that a kill during `work` could leave it in."""
    seen = {}

    def record():
        if (state := frozenset(contents(root).items())) not in seen:
            seen[state] = shutil.copytree(root, root.with_name(f"{root.name}-{len(seen)}"))

    with monkeypatch.context() as patch:
        before_each_step(patch, record)
        work()
    record()
    return [*seen.values()]


@pytest.mark.parametrize(
    "case",
    [
        "whole",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("to shards", "no hard links")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*kept as")
def test_a_kill_at_any_step_leaves_a_whole_model(old, new, tmp_path, monkeypatch, case):
    out = tmp_path / "root/out"
    old.save_pretrained(out, max_shard_size="1GB" if case == "to shards" else "80KB")
    tokenizer("old").save_pretrained(out)
    edit_json(add(out) / "config.json", note="an edit")
    edited, templates = (out / "config.json").read_bytes(), {"qwen2": "old", "llama": "new"}
    if case == "no hard links":
        monkeypatch.setattr(os, "link", lambda *_: os.stat(""))  # noqa: PTH116
    if case == "to shards":
        templates["llama"] = "old"

    def work():
        if case == "to shards":
            new.save_pretrained(out, max_shard_size="30KB")
        else:
            fb.save_model(new, out, tokenizer=tokenizer("new"), overwrite=True)

    expected, found = {"qwen2": logits(old), "llama": logits(new)}, []
    for root in states_during(work, out.parent, monkeypatch):
        folder = root / "out"
        assert contents(folder).items() >= USERS.items()
        for load in transformers.AutoModelForCausalLM.from_pretrained, fb.load_model:
            kind = (model := load(folder)).config.model_type
            assert torch.equal(logits(model), expected[kind])
        assert (folder / "chat_template.jinja").read_text() == templates[kind]
        found.append(kind)
        fb.save_model(new, folder, overwrite=True)
        assert edited in contents(folder).values()
        assert not [*root.rglob(".*fewbits*")]
    assert found == sorted(found, reverse=True)
    assert min(map(found.count, expected)) > 3


@pytest.mark.parametrize("exists", [False, True])
def test_a_first_save_that_is_killed_can_be_repeated(new, tmp_path, monkeypatch, exists):
    out = tmp_path / "root/out"
    (out if exists else out.parent).mkdir(parents=True)
    for root in states_during(lambda: fb.save_model(new, out), out.parent, monkeypatch):
        try:
            fb.save_model(new, root / "out")
        except FileExistsError:
            assert is_same(root / "out", new)
            fb.save_model(new, root / "out", overwrite=True)
        assert contents(root) == contents(out.parent)


@pytest.mark.exhaustive
def test_a_full_disk_at_any_step_leaves_a_whole_model(old, new, tmp_path, monkeypatch):
    fb.save_model(old, tmp_path / "first")
    add(tmp_path / "first")
    failures = 0
    while True:
        out, left = shutil.copytree(tmp_path / "first", tmp_path / str(failures)), [failures]

        def fail(left=left):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            before_each_step(patch, fail)
            try:
                fb.save_model(new, out, overwrite=True)
                possible = [new]
            except OSError:
                possible = [old, new]
        assert any(is_same(out, model) for model in possible)
        assert contents(out).items() >= USERS.items()
        if left[0] >= 0:
            break
        failures += 1
    assert failures > 10


@pytest.mark.parametrize("exists", [False, True])
def test_a_save_leaves_the_files_of_another_that_is_under_way(old, new, tmp_path, exists):
    out, started, may_go_on = tmp_path / "out", threading.Event(), threading.Event()
    if exists:
        fb.save_model(old, out)

    class Slow:
        def save_pretrained(self, folder):
            started.set()
            may_go_on.wait()

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(fb.save_model, new, out, tokenizer=Slow(), overwrite=True)
        try:
            assert started.wait(60)
            fb.save_model(old, out, overwrite=True)
        finally:
            may_go_on.set()
        slow.result()
    assert is_same(out, new)
    assert not [*tmp_path.rglob(".*")]


def test_a_job_leaves_the_journal_to_another_and_a_folder_that_may_be_the_only_copy(new, tmp_path):
    out, only_copy = tmp_path / "out", {".out.fewbits-saving-0a1b2c3d/old/config.json": b"{}"}
    add(tmp_path, only_copy)
    with resumable(RunContext(), out) as slower:
        slower.save_step("block", {"w": torch.ones(1)})
        with resumable(RunContext(), out):
            fb.save_model(new, out)
        assert slower.load_step("block") == {"w": 1}
    assert not journal_of(out).exists()
    assert contents(tmp_path).items() >= only_copy.items()
