"""A vision-language model is a pair of GGUF files. `make llama-cpp` runs them in llama.cpp."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from gguf_models import quantized_for_gguf, tensors_in, values_in, write
from mock_hub import NAME, mock_hub
from support import relative_error
from vision_models import KINDS, asked, picture, save_trained_vlm

import fewbits as fb
from fewbits.checkpoints.images import load_processor
from fewbits.checkpoints.sources import weight_bytes
from fewbits.checkpoints.stamps import source_stamps
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.cli.render.runtimes import commands
from fewbits.contents.provenance import Provenance
from fewbits.errors import InputError
from fewbits.gguf.file import digests
from fewbits.gguf.file.file_types import file_bytes
from fewbits.gguf.file.header import entries_for
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.file.writer import Writer
from fewbits.models.export.target import Output
from fewbits.modules.meta_model import skeleton_like
from fewbits.workflows.targets import TARGETS

GGUF = TARGETS["gguf"]
QUICK = "idefics3", "gemma3", "gemma4", "qwen3_vl"
SHORT = "--max-tokens", 64, "--calibration-tokens", 128, "--context", 32


def exported(folder, kind="idefics3", name="m.gguf", seed=1, **tower):
    """Writes a float model's pair of files, and returns the model."""
    save_trained_vlm(source := folder / f"{name}.source", kind, seed, **tower)
    write(model := fb.load_model(source), folder / name, load_tokenizer(source))
    return model


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return folder, exported(folder), exported(folder, name="other.gguf", seed=2)


@pytest.fixture
def pair(pairs, tmp_path):
    """A folder with m.gguf and its projector."""
    (folder := tmp_path / "pair").mkdir()
    for name in "m.gguf", "mmproj-m.gguf":
        shutil.copy(pairs[0] / name, folder)
    return folder


def seen(model, source):
    with torch.no_grad():
        return model(**asked(load_processor(source), picture())).logits[0]


def rewrite(path, values, rename=lambda name: name):
    """Makes a file another program's. A value of None removes its key."""
    file = GgufFile(path)
    values = {k: x for k, x in (file.values | values).items() if x is not None}
    data = {rename(name): (kind, file.fetch(name).copy()) for name, kind in file.kinds.items()}
    entries = entries_for({k: x for k, x in values.items() if k != digests.PROJECTOR})
    Writer(entries, {k: x.shape for k, (_, x) in data.items()}).write(path, data.values(), b"")


def takes_images(source):
    return hasattr(fb.load_model(source).config, "vision_config")


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in KINDS]
)
def test_a_model_and_its_processor_come_back_from_their_files(tmp_path, kind):
    save_trained_vlm(source := tmp_path / "source", kind)
    model, tokenizer = quantized_for_gguf(fb.load_model(source)), load_tokenizer(source)
    outline = GGUF.outline(skeleton_like(model), tokenizer)
    path = write(model, tmp_path / "m.gguf", tokenizer)
    assert (
        relative_error(seen(fb.load_model(path, compute="none"), path), seen(model, source)) < 1e-4
    )
    assert tensors_in(tmp_path / "mmproj-m.gguf")["v.blk.1.ffn_up.weight"][0] == "Q8_0"
    if "moe" not in kind and kind != "gemma4":  # Their decoders have rows that stay floats.
        assert file_bytes("Q8_0", outline) == weight_bytes(path)


def test_the_commands_write_and_read_both_files(run, pairs, short_timings):
    source = pairs[0] / "m.gguf.source"
    Path("photos").mkdir()
    for seed in range(4):
        picture(seed).save(f"photos/{seed}.png")
    options = "--to", "gguf", "--size", "140kB", "--calibration", "photos", *SHORT, "--json"
    status, out, err = run("quantize", source, *options, "-o", "m.gguf")
    assert status == 0, err
    assert "leaves out" not in err
    report = json.loads(out)
    assert report["bytes"] == sum(x.stat().st_size for x in Path().glob("*.gguf")) <= 140_000
    assert report["tower_error"] > 0
    lines = commands(Path("m.gguf"))
    assert lines["llama.cpp"].endswith("-m ./m.gguf --mmproj ./mmproj-m.gguf")
    assert """echo 'FROM "./mmproj-m.gguf"' >> ./m.gguf.Modelfile""" in lines["Ollama"]
    status, out, err = run("inspect", "m.gguf", "--tensors")
    assert "mm.model.fc" in out
    assert "token_embd" in out
    options = "Hi", "--image", "photos/0.png", "--max-new-tokens", 3
    assert run("generate", "m.gguf", *options)[0] == 0
    Path("mmproj-m.gguf").unlink()
    status, _, err = run("generate", "m.gguf", *options)
    assert status == 1
    assert "mmproj-m.gguf, which was written with it, is missing" in err


@pytest.mark.exhaustive
def test_the_reported_loss_is_that_of_the_files(run, pairs, short_timings):
    source, short = pairs[0] / "m.gguf.source", ("--max-tokens", 64, "--context", 32, "--json")
    Path("photos").mkdir()
    picture().save("photos/0.png")
    options = "--to", "gguf", "--weights", "int4", "--method", "nearest", "--images", "photos"
    report = json.loads(run("quantize", source, *options, *short, "-o", "m.gguf")[1])
    status, out, err = run("compare", source, "m.gguf", "--images", "photos", *short)
    assert status == 0, err
    row = json.loads(out)["rows"][-1]
    for name in "kl", "image_kl", "tower_error":
        assert row[name] == pytest.approx(report[name], rel=1e-3)


@pytest.mark.exhaustive
def test_an_audio_tower_is_left_out_and_the_rest_is_compared(run, short_timings):
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_trained_vlm("source", "gemma4", audio=audio | {"output_proj_dims": 32})
    status, _, err = run("convert", "source", "--to", "gguf", "-o", "m.gguf")
    assert (status, "leaves out the rest (audio_tower, embed_audio)" in err) == (0, True)
    status, out, err = run("compare", "source", "m.gguf", "--max-tokens", 64, "--json")
    assert status == 0, err
    assert json.loads(out)["rows"][-1]["kl"] < 1e-6


@pytest.mark.exhaustive
def test_a_pair_is_converted_again(run, pairs, pair):
    assert run("convert", pair / "m.gguf", "--to", "gguf", "-o", "again.gguf")[0] == 0
    actual = seen(fb.load_model("again.gguf"), "again.gguf")
    assert relative_error(actual, seen(pairs[1], pair / "m.gguf")) < 1e-5


def test_a_folder_made_from_a_pair_still_takes_images(run, pairs, pair):
    assert run("convert", pair / "m.gguf", "--to", "float", "-o", "floats")[0] == 0
    actual = seen(fb.load_model("floats"), "floats")
    assert relative_error(actual, seen(pairs[1], pair / "m.gguf")) < 1e-5


def test_a_projector_is_found_under_any_name_by_its_digest(pairs, pair):
    (pair / "mmproj-m.gguf").rename(pair / "Renamed.MMPROJ.GGUF")
    shutil.copy(pairs[0] / "mmproj-other.gguf", pair / "mmproj-m.gguf")
    path = pair / "m.gguf"
    assert relative_error(seen(fb.load_model(path), path), seen(pairs[1], path)) < 1e-5
    assert str(pair / "Renamed.MMPROJ.GGUF") in source_stamps(path)


def test_another_models_projector_is_never_used_silently(pairs, pair):
    (pair / "mmproj-m.gguf").unlink()
    other = Path(shutil.copy(pairs[0] / "mmproj-other.gguf", pair))
    with pytest.warns(UserWarning, match="mmproj-other.gguf is not used.*name it mmproj-m.gguf"):
        assert not takes_images(pair / "m.gguf")
    other.rename(pair / "mmproj-m.gguf")
    with pytest.warns(UserWarning, match="is used, but may be another model's"):
        assert takes_images(pair / "m.gguf")


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_converters_files_pair_by_the_models_name(pairs, pair):
    def swapped(name):  # as older converters named an MLP's layers
        return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")

    (projector := pair / "mmproj-F16.gguf").write_bytes((pair / "mmproj-m.gguf").read_bytes())
    (pair / "mmproj-m.gguf").unlink()
    rewrite(path := pair / "m.gguf", {"general.name": "Smol VLM"})
    rewrite(projector, {"general.name": "smol-vlm"}, swapped)
    assert relative_error(seen(fb.load_model(path), path), seen(pairs[1], path)) < 1e-5
    for name in "Smol VLM tuned", None:
        rewrite(projector, {"general.name": name})
        with pytest.warns(UserWarning, match="mmproj-F16.gguf is not used"):
            assert not takes_images(path)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"clip.vision.projection_dim": 96}, "vectors of 96 values"),
        ({"clip.projector_type": "gemma3"}, "does not suit llama"),
        ({"clip.projector_type": "pixtral"}, "its type is pixtral"),
    ],
)
def test_a_projector_that_does_not_fit_leaves_a_model_of_text(pair, values, cause):
    rewrite(pair / "mmproj-m.gguf", values)
    with pytest.warns(UserWarning, match=cause):
        assert not takes_images(pair / "m.gguf")
    with pytest.raises(InputError, match=cause):
        load_processor(pair / "m.gguf")


def test_a_bad_projector_is_an_error_that_names_it(pair):
    data = (path := pair / "mmproj-m.gguf").read_bytes()
    with pytest.raises(InputError, match="it is a projector"):
        fb.load_model(path)
    for bad in data[:-40], data[:-40] + bytes(40):
        path.write_bytes(bad)
        with pytest.raises(InputError, match=r"mmproj-m\.gguf"):
            fb.load_model(pair / "m.gguf")
    for values in {"clip.vision.patch_size": 0}, {"clip.vision.image_std": [0.0] * 3}:
        path.write_bytes(data)
        rewrite(path, values)
        with pytest.raises(InputError, match=rf"mmproj-m\.gguf.*{next(iter(values))}"):
            load_processor(pair / "m.gguf")


def test_an_unused_token_stands_in_for_a_missing_placeholder(tmp_path):
    model, path = exported(tmp_path, "gemma3"), tmp_path / "m.gguf"
    tokens = GgufFile(path).values["tokenizer.ggml.tokens"].copy()
    tokens[model.config.image_token_id] = "<unused7>"
    rewrite(path, {"tokenizer.ggml.tokens": tokens, "general.name": "a"})
    rewrite(tmp_path / "mmproj-m.gguf", {"general.name": "a"})
    expected = seen(model, tmp_path / "m.gguf.source")
    assert relative_error(seen(fb.load_model(path), path), expected) < 1e-4


def test_a_repository_gives_one_projector(pairs, pair, monkeypatch):
    (pair / "Q8_0").mkdir()
    (pair / "m.gguf").rename(pair / "Q8_0/m-Q8_0.gguf")
    shutil.copy(pair / "mmproj-m.gguf", pair / "mmproj-F32.gguf")
    shutil.copy(pairs[0] / "mmproj-other.gguf", pair / "mmproj-a.gguf")
    with mock_hub(pair, monkeypatch) as hub:
        name = f"{NAME}:Q8_0"
        assert relative_error(seen(fb.load_model(name), name), seen(pairs[1], name)) < 1e-5
        assert hub.sent == ["Q8_0/m-Q8_0.gguf", "mmproj-m.gguf"]
        hub.go_offline()
        assert takes_images(name)


def test_no_projector_is_lost_by_writing(pairs, pair):
    folder, model, other = pairs
    path, tokenizer = pair / "m.gguf", load_tokenizer(folder / "m.gguf")
    GGUF.write(other, Output(path, True, tokenizer))
    assert {x.name for x in pair.iterdir()} == {"m.gguf", "mmproj-m.gguf"}
    path.unlink()
    with pytest.raises(FileExistsError, match=r"mmproj-m\.gguf"):
        GGUF.write(model, Output(path, False, tokenizer))
    assert not path.exists()
    before = (pair / "mmproj-m.gguf").read_bytes()
    with pytest.warns(UserWarning, match="kept as mmproj-m.gguf.bak"):
        GGUF.write(model, Output(path, True, tokenizer))
    assert (pair / "mmproj-m.gguf.bak").read_bytes() == before


def test_settings_that_llama_cpp_ignores_are_named_and_kept(run, pairs):
    source = Path(shutil.copytree(pairs[0] / "m.gguf.source", "source"))
    settings = json.loads((path := source / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"do_image_splitting": False, "do_normalize": False}))
    assert (
        "without this model's do_image_splitting"
        in run("convert", source, "--to", "gguf", "-o", "m")[2]
    )
    ours, theirs = (asked(load_processor(x), picture())["pixel_values"] for x in ("m", source))
    assert torch.allclose(ours, theirs)


@pytest.mark.parametrize(
    ("tower", "cause"),
    [({"hidden_act": "relu"}, "hidden_act"), ({"intermediate_size": 32}, "would swap")],
)
def test_a_tower_that_llama_cpp_would_run_otherwise_is_left_out(run, tower, cause):
    save_trained_vlm("source", **tower)
    status, _, err = run("convert", "source", "--to", "gguf", "-o", "m.gguf")
    assert (status, cause in err) == (0, True)
    assert not Path("mmproj-m.gguf").exists()


def test_like_writes_the_projector_too(run, pairs, pair):
    source = pairs[0] / "m.gguf.source"
    status, _, err = run("convert", source, "--like", pair / "m.gguf", "-o", "new.gguf")
    assert (status, "not written" in err) == (0, False)
    assert (
        relative_error(seen(fb.load_model("new.gguf"), "new.gguf"), seen(pairs[1], source)) < 1e-5
    )


def test_both_files_name_the_model(pairs, tmp_path):
    tokenizer, provenance = load_tokenizer(pairs[0] / "m.gguf"), Provenance("Smol", license="mit")
    GGUF.write(pairs[1], Output(tmp_path / "m.gguf", False, tokenizer, provenance=provenance))
    for name in "m.gguf", "mmproj-m.gguf":
        values = values_in(tmp_path / name)
        assert (values["general.name"], values["general.license"]) == ("Smol", "mit")
