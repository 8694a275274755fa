"""The manual's examples run, on small random models in place of the hub's; its links lead on."""

import re
import shlex
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from served import started
from tiny import byte_tokenizer, other_model, tiny_model, trained_tokenizer
from vision_models import picture, save_tiny_vlm

import fewbits as fb
import fewbits.hf
from fewbits.numeric.choices import EFFORTS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
BLOCKS = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def replacements(tmp_path_factory):
    text, vision = tmp_path_factory.mktemp("text"), tmp_path_factory.mktemp("vision")
    tiny_model(vocab_size=600, num_hidden_layers=1).save_pretrained(text)
    (tokenizer := trained_tokenizer("gpt-2")).chat_template = byte_tokenizer().chat_template
    tokenizer.save_pretrained(text)
    other_model("ViTForImageClassification")[0].save_pretrained(vision)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(vision)
    encoder = tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=600, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(encoder)
    (tokenizer := trained_tokenizer("gpt-2")).pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(encoder)
    models = {"HuggingFaceTB/SmolLM2-135M-Instruct": text, "google/vit-base-patch16-224": vision}
    models["sentence-transformers/all-MiniLM-L6-v2"] = encoder
    # It needs a longer context for a tool's description.
    models["HuggingFaceTB/SmolLM3-3B"] = agent = tmp_path_factory.mktemp("agent")
    tiny_model(vocab_size=600, num_hidden_layers=1, max_position_embeddings=768).save_pretrained(
        agent
    )
    transformers.AutoTokenizer.from_pretrained(text).save_pretrained(agent)
    save_tiny_vlm(vlm := tmp_path_factory.mktemp("vlm"))
    models["HuggingFaceTB/SmolVLM-256M-Instruct"] = vlm
    for name, seeds in ("my-photos", range(3)), ("other-photos", [3]):
        models[name] = tmp_path_factory.mktemp("pictures")
        for seed in seeds:
            picture(seed).save(models[name] / f"{seed}.jpg")
    models["my-text.txt"] = tmp_path_factory.mktemp("prose") / "my-text.txt"
    models["my-text.txt"].write_text((ROOT / "LICENSE").read_text()[:2500])
    return models | {'"cuda"': '"cuda"' if torch.cuda.is_available() else '"cpu"'}


@pytest.fixture
def less_calibration(monkeypatch):
    """Gives each effort an eighth of its tokens, which is plenty for these small models."""
    for name, effort in EFFORTS.items():
        tokens = tuple(count // 8 for count in effort.tokens)
        less = effort._replace(tokens=tokens, distillation_tokens=effort.distillation_tokens // 8)
        monkeypatch.setitem(EFFORTS, name, less)


@pytest.fixture
def shell(run, short_timings):
    """Runs a line of shell. A server goes on in the background until the test ends."""

    def shell(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "curl":
            assert b'"choices"' in subprocess.check_output([program, "--fail", *arguments])
        elif program == "fewbits" and arguments[0] == "serve":
            servers.enter_context(started(*arguments[1:]))
        elif program == "fewbits":
            status, _, err = run(*arguments)
            assert status == 0, err
        else:
            assert program in ("make", "pip", "torchrun"), f"{line} was not run"

    with ExitStack() as servers:
        yield shell


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, replacements, shell, less_calibration):
    text = page.read_text()
    if "smol-4bit" in text and "-o smol-4bit" not in text:
        model = fb.quantize_model(fb.load_model(next(iter(replacements.values()))))
        fb.save_model(model, "smol-4bit")
        fb.Recipe().save("smol-4bit/recipe.toml")
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = re.sub(r"(?<=[: ])8000\b", str(free.getsockname()[1]), text)
    for real, small in replacements.items():
        text = text.replace(real, str(small))
    names = {"images": [Image.effect_noise((20, 20), 50).convert("RGB")] * 2}
    for language, code in BLOCK.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("example.toml").write_text(code)
            fb.Recipe.load("example.toml")
        else:
            for line in code.splitlines():
                shell(line)


def test_the_api_reference_has_every_function_and_class():
    modules = {"fewbits": fb, "fewbits.training": fb.training, "fewbits.hf": fewbits.hf}
    public = {
        f"{prefix}.{name}"
        for prefix, module in modules.items()
        for name in module.__all__
        if callable(getattr(module, name))
    }
    assert set(re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)) == public


def test_the_readmes_ratios_are_those_of_the_benchmarks():
    def ratios(page):
        return set(re.findall(r"\d+\.\d\dx", BLOCKS.sub("", (ROOT / page).read_text())))

    assert set() < ratios("README.md") <= ratios("docs/benchmarks.md")


def test_every_benchmark_has_its_tables_and_its_processor():
    script = (ROOT / "benchmarks/run.py").read_text()
    sections = re.findall(r'^    "([a-z0-9-]+)": "\w+\.\w+",$', script, re.MULTILINE)
    page = (ROOT / "docs/benchmarks.md").read_text()
    written = re.findall(r"^\*Section `(.+?)`: .*\n\n<!-- end of \1 -->", page, re.MULTILINE)
    unmeasured = re.findall(r"^<!-- (.+?) -->\n\n\*This has not been measured", page, re.MULTILINE)
    assert sorted(written + unmeasured) == sorted(sections) != []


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
