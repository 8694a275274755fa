"""The manual's examples run, on small random models in place of the hub's; its links lead on."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from tiny import other_model, tiny_model, trained_tokenizer

import fewbits as fb

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    text, vision = tmp_path_factory.mktemp("text"), tmp_path_factory.mktemp("vision")
    tiny_model(vocab_size=600, num_hidden_layers=1).save_pretrained(text)
    trained_tokenizer("gpt-2").save_pretrained(text)
    other_model("ViTForImageClassification")[0].save_pretrained(vision)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(vision)
    models = {"HuggingFaceTB/SmolLM2-135M-Instruct": text, "google/vit-base-patch16-224": vision}
    return models | {'"cuda"': '"cuda"' if torch.cuda.is_available() else '"cpu"'}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, stand_ins, run):
    text = page.read_text()
    if "smol-4bit" in text and "-o smol-4bit" not in text:
        model = fb.quantize_model(fb.load_model(next(iter(stand_ins.values()))))
        fb.save_model(model, "smol-4bit")
        fb.Recipe().save("smol-4bit/recipe.toml")
    for real, small in stand_ins.items():
        text = text.replace(real, str(small))
    names = {"images": [Image.effect_noise((20, 20), 50).convert("RGB")] * 2}
    for language, code in BLOCK.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("example.toml").write_text(code)
            fb.Recipe.load("example.toml")
        for line in re.findall(r"^fewbits (.*)", code * (language == "sh"), re.MULTILINE):
            status, _, err = run(*shlex.split(line, comments=True))
            assert status == 0, err


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_make_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), (file, anchor)
    for target in re.findall(
        r"(?:^|`)make ([a-z-]+)(?=`| +[#A-Z])", page.read_text(), re.MULTILINE
    ):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
