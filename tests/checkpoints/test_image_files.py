"""Reading images, and loading the processors that prepare them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import save_tiny_model
from vision_models import KINDS, asked, picture, save_tiny_vlm

import fewbits as fb
from fewbits.checkpoints import images
from fewbits.checkpoints.images import load_processor, read_image
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.errors import InputError


def test_an_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), np.rot90(picture(), -1))


@pytest.mark.parametrize(
    ("image", "options", "color"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), {}, (127, 127, 127)),
        (Image.new("RGB", (2, 2), "red").quantize(), {}, (255, 0, 0)),
        (Image.new("RGB", (2, 2), "red").quantize(), {"transparency": 0}, (255, 255, 255)),
        (Image.new("I;16", (2, 2), 0x4040), {}, (64, 64, 64)),
    ],
)
def test_an_image_has_the_colors_that_a_viewer_shows(tmp_path, image, options, color):
    image.save(tmp_path / "a.png", **options)
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == color


def test_a_bad_image_is_refused_with_its_cause(tmp_path, monkeypatch):
    picture(size=(200, 200)).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:2000])
    (tmp_path / "text.png").write_text("not an image")
    causes = {"no.png": "no file", "": "folder", "cut.jpg": "truncated", "text.png": "not an image"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / name)
    monkeypatch.setattr(images, "MOST_PIXELS", 39_999)
    with pytest.raises(InputError, match="over 39,999 pixels"):
        read_image(whole)


def test_reading_an_image_needs_no_torch():
    code = "import sys, fewbits.checkpoints.images; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_keeps_its_processor_and_its_template(tmp_path, kind):
    save_tiny_vlm(tmp_path / "float", kind)
    model = fb.load_model(tmp_path / "float")
    fb.save_model(fb.quantize_model(model, "int8", "nearest"), tmp_path / "saved")
    processor = load_processor(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").chat_template == processor.chat_template
    with torch.no_grad():
        first, second = (model(**asked(processor, picture(n))).logits[0, -1] for n in (0, 1))
    assert not torch.allclose(first, second, atol=1e-3)


def test_a_model_without_a_processor_is_refused(tmp_path):
    save_tiny_model(tmp_path / "text")
    with pytest.raises(InputError, match="takes no images"):
        load_processor(tmp_path / "text")
    save_tiny_vlm(tmp_path / "vlm")
    for path in (tmp_path / "vlm").glob("*processor_config.json"):
        path.unlink()
    with pytest.raises(InputError, match=r"has no processor_config\.json"):
        load_processor(tmp_path / "vlm")
