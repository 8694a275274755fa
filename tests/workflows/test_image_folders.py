"""A folder of images calibrates a model's tower, and measures its loss."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from tiny import other_model, token_ids
from vision_models import KINDS, asked, picture, save_tiny_vlm, tiny_vlm

import fewbits as fb
from fewbits.cli.samples import SampleOptions
from fewbits.execution.batches import run as run_batch
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import LayerwiseRunner
from fewbits.execution.multimodal import Exchange, compared_positions
from fewbits.execution.run_context import RunContext
from fewbits.quantization import image_replies
from fewbits.workflows.quantize import QuantizeJob
from fewbits.workflows.source_model import SourceModel

pytestmark = pytest.mark.filterwarnings("ignore:.*are not quantized")
SHORT = "--calibration-tokens", 256, "--max-tokens", 64
FIGURES = "kl", "image_kl", "image_tokens", "tower_error"


@pytest.fixture(autouse=True)
def _short_replies(monkeypatch):
    monkeypatch.setattr(image_replies, "REPLY_TOKENS", 8)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    save_tiny_vlm(folder := tmp_path_factory.mktemp("vlm"))
    return folder


def images(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        picture(seed).save(folder / f"{seed}.png")
    return folder


@pytest.fixture
def photos(tmp_path):
    return images(tmp_path / "photos", range(4))


def source_model(source, **options):
    return SourceModel(str(source), SampleOptions(**options).read(), None, "cpu", False)


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_is_calibrated_and_measured(quantize, photos, tmp_path, kind):
    save_tiny_vlm(tmp_path / "vlm", kind)
    options = "--calibration", photos, "--weights", "int4", "--stream", "--json"
    document = quantize(*options, *SHORT, source="vlm")
    assert document["at_8_bits"] == document["unmeasured"] == []
    assert (document["calibration_images"], document["evaluation_images"]) == (2, 1)
    assert (document["tokens"], document["image_tokens"]) == (64, 8)
    assert 0.01 < document["tower_error"] < 0.5
    assert 0 < document["image_kl"] != document["kl"]


def test_streaming_and_resuming_change_nothing(quantize, vlm, photos, monkeypatch):
    options = "--calibration", photos, "--json", *SHORT
    expected = quantize(*options, source=vlm, output="whole")

    def interrupt(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("fewbits.models.export.target.Target.write", interrupt)
        with pytest.raises(AssertionError, match="disk is full"):
            quantize(*options, "--stream", source=vlm)
    monkeypatch.setattr(image_replies, "narrow_copy", interrupt)
    resumed = quantize(*options, "--stream", source=vlm)
    assert [resumed[x] for x in FIGURES] == pytest.approx([expected[x] for x in FIGURES], 1e-3)


@pytest.mark.parametrize("options", ["--bits 7", "--max-kl 0.002", "--distill", "--effort quick"])
def test_budgets_and_efforts_take_images(quantize, vlm, photos, options):
    document = quantize("--calibration", photos, "--json", *SHORT, *options.split(), source=vlm)
    assert document["at_8_bits"] == []
    assert 0 < document["image_kl"] <= (0.002 if "kl" in options else 0.2)
    assert "--bits" not in options or document["bits_per_weight"] <= 7


def test_the_screen_shows_images_or_says_how_to_give_them(quantize, vlm, photos):
    def screen(*options):
        return " ".join(quantize(*options, *SHORT, "--overwrite", source=vlm).split())

    shown = screen("--calibration", photos)
    for part in "KL on images", "Tower error", "about 1 image held out", "with 2 images":
        assert part in shown
    assert "give --calibration a folder of images" in screen("--images", photos)
    assert "give --images" in screen("--calibration", photos / "0.png")


def test_compare_measures_on_images(run, vlm, photos, tmp_path):
    options = "--calibration", photos, "--images", images(tmp_path / "others", [7, 8]), *SHORT
    status, out, err = run(
        "compare", vlm, "fp32", "int8", "int3", *options, "--json", "--html", "page.html"
    )
    assert status == 0, err
    exact, wide, narrow = json.loads(out)["rows"]
    for figure in "image_kl", "tower_error":
        assert exact[figure] < 1e-5 < wide[figure] < narrow[figure] / 5
    page = (tmp_path / "page.html").read_text()
    for part in "Image KL", "Tower error", "about 2 images", "positions that changed most":
        assert part in page


def test_a_folder_may_hold_captions_text_and_stray_files(vlm, tmp_path, capsys):
    folder = images(tmp_path / "mixed", [])
    picture(0).save(folder / "a.JPG")
    (folder / "a.TXT").write_text("An <image> of a cat.")
    (folder / "notes.md").write_text("Some prose. " * 5)
    for name in "Thumbs.db", "clip.mov":
        (folder / name).write_bytes(b"\xd0\xcf\x11\xe0")
    source = source_model(vlm, calibration=folder, calibration_tokens=160)
    assert "clip.mov is not an image or text, so it is left out\n" in capsys.readouterr().err
    notes, written, exchange = source.calibration(source.open(), RunContext())[0].batches
    assert source.decode(notes[0]).startswith("Some prose.")
    assert notes.numel() + written.numel() == 160
    reply = exchange["input_ids"][0, exchange.reply_start :]
    assert (source.decode(reply), len(reply)) == ("An <image> of a cat.", 20)


def test_an_evaluation_image_never_calibrates(vlm, photos):
    shutil.copy(photos / "2.png", photos / "copy.png")
    found = source_model(vlm, calibration=photos).images
    (measured,) = (question.prompt["pixel_values"] for question in found.evaluation)
    assert measured.shape[:2] == (1, 1)  # It is not cut into tiles.
    assert len(found.calibration) == 3
    assert not any(torch.equal(x.prompt["pixel_values"], measured) for x in found.calibration)


def test_bad_images_are_refused_before_any_work(
    run, vlm, tiny_folder, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(QuantizeJob, "run", None)
    (images(tmp_path / "broken", [5]) / "6.jpg").write_bytes(b"\xff\xd8\xff")
    images(tmp_path / "empty", [])
    images(tmp_path / "copies", [1])
    for source, options, cause in (
        (tiny_folder, "--calibration photos", "takes no images"),
        (vlm, "--calibration empty", "is empty"),
        (vlm, "--images empty", "has no images"),
        (vlm, "--images nowhere", "no folder"),
        (vlm, "--inputs photos", "use --images"),
        (vlm, "--calibration broken", "6.jpg is"),
        (vlm, "--calibration photos --images photos", "flatter"),
        (vlm, "--calibration photos --images copies", "1.png is the evaluation image"),
    ):
        status, _, err = run("quantize", source, "-o", "out", *options.split())
        assert (status != 0, cause in err, err.count("\n")) == (True, True, 1), err


def test_images_add_to_the_expected_time(vlm, photos):
    recipe = fb.Recipe()
    text, none, _ = source_model(vlm).workload(recipe, False, True)
    tokens, patches, an_image = source_model(vlm, calibration=photos).workload(recipe, False, True)
    assert not any(none)
    assert (an_image, patches.written, patches.by_gptq, patches.evaluated) == (16, 64, 48, 16)
    assert tokens.by_gptq > text.by_gptq


def test_a_model_of_images_alone_takes_a_folder(quantize, tmp_path):
    other_model("ViTForImageClassification")[0].save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained("vit")
    folder = images(tmp_path / "photos", range(12))
    document = quantize("--calibration", folder, "--json", source="vit")
    assert (document["method"], document["calibration_images"]) == ("gptq", 9)
    assert document["tokens"] == 3
    assert 0 < document["output_error"] < 0.05


def test_text_waits_for_the_images_at_the_decoder():
    model, processor = tiny_vlm("gemma4")  # It defines its connector after its decoder.
    batches = token_ids(1, 8), dict(asked(processor, picture()))
    passes = [lambda batch=batch: run_batch(model, batch) for batch in batches]
    connector, first = model.model.embed_vision, model.get_decoder().layers[0]
    with LayerwiseRunner(
        FloatModel(model), passes, {connector}, RunContext().ranks
    ).started() as steps:
        assert next([*calls] for module, calls in steps if module is first) == [0, 1]


def test_only_a_reply_is_compared():
    model, processor = tiny_vlm("qwen3_vl")
    exchange = Exchange(asked(processor, picture()), torch.tensor([5, 6, 7]))
    with torch.no_grad():
        mask = compared_positions(model, model(**exchange).logits, exchange)
    assert exchange["input_ids"].roll(-1, 1)[mask].tolist() == [5, 6, 7]


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_python_takes_a_processors_outputs(kind):
    original, processor = tiny_vlm(kind)
    calibration = [*(asked(processor, picture(seed)) for seed in range(3)), token_ids(2, 64)]
    model = fb.quantize_model(copy.deepcopy(original), "int4", calibration=calibration)
    inputs, text = asked(processor, picture(9)), token_ids(60)
    alone, of_text, both = (fb.evaluate(model, original, x) for x in (inputs, text, [inputs, text]))
    is_text = inputs.input_ids != original.config.image_token_id
    with torch.no_grad():
        p, q = (each(**inputs).logits[is_text].log_softmax(-1) for each in (original, model))
        given = {name: inputs[name] for name in inputs if name.startswith(("pixel", "image"))}
        theirs, ours = (
            torch.cat([*each.get_image_features(**given).pooler_output])
            for each in (original, model)
        )
    kl = float((p.exp() * (p - q)).sum(-1).mean())
    assert alone.kl == alone.image_kl == both.image_kl == pytest.approx(kl, 1e-3)
    assert both.tower_error == pytest.approx(float((ours - theirs).norm() / theirs.norm()), 1e-3)
    assert (both.kl, both.image_tokens, both.coverage) == (of_text.kl, is_text.sum(), 1)
    assert "Tower error" in str(both)
