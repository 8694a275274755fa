import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import run_python
from tiny import save_tiny_model

import fewbits as fb
from fewbits.evaluation.throughput import ThroughputTest, TimedRun

TEXT = "The first line of a text.\nAnd the second, which is longer.\n" * 3


def test_the_screen_answers_every_question(run, tiny_folder):
    # The `quantize` fixture shortens the sample replies, and here their lines must count.
    options = "--max-tokens", 200, "--calibration-tokens", 1024, "--weights", "nf4"
    status, screen, err = run("quantize", tiny_folder, "-o", "out", *options)
    assert status == 0, err
    for fact in (
        "nf4", "float16 per 64", "int8:g32", "int32", "smaller", "standard error", "Perplexity",
        "Top-1", "likeliest token", "tokens/s", "Original", "Quantized", "Kernel", "norms",
    ):  # fmt: skip
        assert fact in " ".join(screen.split())
    assert len(screen.splitlines()) <= 36


def test_speed_is_compared_with_the_originals_faster_dtype(quantize, monkeypatch):
    def timed(_, model):
        weight = model.model.layers[0].mlp.up_proj.weight
        rates = {torch.float32: (10, 400), torch.bfloat16: (50, 100)}[weight.dtype]
        return TimedRun("", *((200, 600) if isinstance(weight, fb.Tensor) else rates))

    monkeypatch.setattr(ThroughputTest, "run", timed)
    screen = " ".join(quantize("--method", "nearest").split())
    assert "Decode, tokens/s 50.0 200.0 4.00x the original in bfloat16" in screen
    assert "Prefill, tokens/s 400.0 600.0 1.50x the original in float32" in screen
    assert "the faster is shown" in screen
    assert "no faster" not in screen
    document = quantize("--method", "nearest", "--json", "--overwrite")
    assert document["original"]["tokens_per_second"] == 10
    assert document["original_bfloat16"]["tokens_per_second"] == 50


def test_a_result_that_is_no_faster_says_so(quantize, monkeypatch):
    monkeypatch.setattr(ThroughputTest, "run", lambda *_: TimedRun("", 10, 400))
    assert "The result is no faster here" in " ".join(quantize("--method", "nearest").split())


def test_an_original_that_fails_in_bfloat16_is_timed_in_float32(run, tiny_folder, monkeypatch):
    real = ThroughputTest.run

    def timed(self, model):
        if model.dtype == torch.bfloat16:
            raise RuntimeError('"fft" not implemented for BFloat16')
        return real(self, model)

    monkeypatch.setattr(ThroughputTest, "run", timed)
    status, out, err = run("quantize", tiny_folder, "-o", "out", "--method", "nearest")
    assert (status, out.count("the original in float32"), "the faster" in out) == (0, 2, False)
    assert "does not run in bfloat16" in err


def test_json_agrees_with_the_saved_model(quantize, tiny_folder, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    document = quantize("--json", "--text", "text", "--context", 50)
    model, original = fb.load_model("out"), fb.load_model(tiny_folder)
    ids = transformers.AutoTokenizer.from_pretrained("out")(TEXT).input_ids
    report = fb.evaluate(model, original, ids, context=50)
    for name in "kl", "perplexity", "top1":
        assert document[name] == pytest.approx(getattr(report, name), rel=1e-4)
    assert document["bytes"] == (tmp_path / "out/model.safetensors").stat().st_size
    assert document["original_bytes"] == 2 * original.num_parameters()
    assert document["bits_per_weight"] == 8 * document["bytes"] / original.num_parameters()


def test_text_as_windows_saves_it_gives_the_same_result(quantize, tmp_path):
    (tmp_path / "clean").write_text(text := TEXT[:150] + "\n")
    (tmp_path / "saved").write_bytes(f"{text}\n  \n".replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (quantize("--json", "--text", n, output=f"{n}.out") for n in ("clean", "saved"))
    assert clean["kl"] == saved["kl"]


def test_options_override_a_recipe_file(quantize, tmp_path):
    fb.Recipe("nf4", "bf16", overrides={"*.v_proj": "int8"}).save(tmp_path / "r.toml")
    (tmp_path / "guide").write_text(TEXT)
    document = quantize(
        "--json", "--recipe", "r.toml", "--weights", "INT3", "--calibration", "guide"
    )
    assert [role["format"] for role in document["roles"]] == ["int3:g32", "int8:g32", "bfloat16"]


def test_gpt2(quantize, tmp_path):
    save_tiny_model(tmp_path / "gpt2", "gpt2")
    assert 0 < quantize("--json", "--weights", "int8", source="gpt2")["kl"] < 0.01


def test_generate_streams_what_transformers_writes(quantize, run):
    quantize()
    status, out, err = run("generate", "out", "Hello", "--max-new-tokens", 20)
    assert (status, err.split()[0]) == (0, "20")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("out"), fb.load_model("out")
    ids = tokenizer("<s>Hello</s><s>", return_tensors="pt").input_ids
    written = model.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    expected = tokenizer.decode(written, skip_special_tokens=True)
    document = json.loads(run("generate", "out", "Hello", "--max-new-tokens", 20, "--json")[1])
    assert document["text"] == expected
    assert [c for c in out if c.isalpha() and c > "z"] == [
        c for c in expected if c.isalpha() and c > "z"
    ]


def test_the_cache_and_sampling(quantize, run):
    document = quantize("--json", "--kv-cache", "int4")
    assert (document["recipe"]["kv_cache"], document["path"]) == ("int4:g32", "fused blocks")
    options = "--max-new-tokens", 20, "--kv-cache", "fp8", "--temperature", 2, "--seed"
    first, again, other = (run("generate", "out", "Hi", *options, seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_a_prompt_that_is_not_unicode_is_refused(run, tiny_folder):
    status, _, err = run("generate", tiny_folder, b"caf\xe9".decode(errors="surrogateescape"))
    assert (status, err.count("\n")) == (1, 1)
    assert "not valid Unicode" in err


def test_users_text_stays_text(quantize):
    screen = quantize(output="[bold]\x1b[2J:smile:")
    assert r"[bold]\x1b[2J:smile:" in screen
    assert "\x1b" not in screen


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("TINY -o out --weights int4:32", "unknown option '32'"),
        ("TINY -o out --weights in4", "did you mean 'int4'"),
        ("TINY -o out --method best", "nearest, search, gptq or autoround"),
        ("TINY -o out --text absent", "absent: no such file"),
        ("TINY -o out --text empty", "is empty"),
        ("TINY -o out --text latin", "not UTF-8"),
        ("TINY -o out --text text --calibration text", "calibration text is the evaluation text"),
        ("TINY -o out --recipe absent", "absent: no such file"),
        ("TINY -o out --recipe dead.toml", "did you mean '*.down_proj'"),
        ("TINY -o out --context 1000", "lower --context"),
        ("TINY -o out --context 0", "--context"),
        ("TINY -o out --device cuda:99", "not available"),
        ("TINY -o out --wieghts int4", "--weights"),
        ("TINY -o taken", "exists"),
        ("TINY -o taken --overwrite", "not a fewbits model"),
        ("TINY -o text/out", "not a folder"),
        ("TINY", "--output"),
        ("./absent -o out", "no folder"),
        ("taken -o out", "no config.json"),
        ("text -o out", "is a file"),
        ("vit -o out --method gptq", "pass --calibration"),
        ("vit -o out --text text", "takes pixel_values, not text"),
        ("vit -o out --max-kl 0.1", "use --size or --bits"),
        ("TINY -o out --size big", "write it as 90MB"),
        ("TINY -o out --size 1kB", "the smallest is"),
        ("TINY -o out --bits 1", "bits a weight"),
        ("TINY -o out --bits nan", "above 0"),
        ("TINY -o out --size 1MB --max-kl 0.1", "give only one"),
        ("TINY -o out --size 1MB --weights int4", "leave --weights out"),
        ("TINY -o out --method nearest --calibration text", "uses no calibration"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(run, tiny_folder, tmp_path, arguments, cause):
    (tmp_path / "taken").mkdir()
    files = {"taken/notes": b"mine", "empty": b"\n", "latin": b"caf\xe9", "text": TEXT.encode()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    fb.Recipe(overrides={"*.dwon_proj": "int8"}).save(tmp_path / "dead.toml")
    transformers.ViTConfig(architectures=["ViTModel"]).save_pretrained(tmp_path / "vit")
    before = sorted(tmp_path.rglob("*"))
    status, out, err = run("quantize", *arguments.replace("TINY", str(tiny_folder)).split())
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_nan_weight_is_named_and_nothing_is_written(run, tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "damaged") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, path, {"format": "pt"})
    status, _, err = run("quantize", "damaged", "-o", "out")
    assert (status, err.count("\n")) == (1, 1)
    assert "model.layers.1.mlp.up_proj.weight" in err
    assert not (tmp_path / "out").exists()


def test_a_quantized_model_is_not_quantized_again(quantize, run):
    quantize()
    assert "already quantized" in run("quantize", "out", "-o", "again")[2]
    assert "already quantized" in run("generate", "out", "Hi", "--weights", "int8")[2]


@pytest.mark.parametrize(
    "arguments", ["--help", "quantize --help", "show", "show fp8 1", "quantize m -o o --weights x"]
)
def test_help_and_early_errors_load_no_torch(arguments):
    code = """if True:
        import sys
        from fewbits.cli.main import main
        main(sys.argv[1:])
        print("loaded:", sorted({"torch", "transformers", "numpy"} & sys.modules.keys()))
    """
    assert run_python(code, *arguments.split()).stdout.endswith("loaded: []\n")


@pytest.mark.parametrize("bug", [ValueError, AttributeError, KeyError, TypeError])
@pytest.mark.parametrize("place", ["checkpoints.headers._entry", "numeric.recipes._parse_storage"])
def test_a_bug_is_not_blamed_on_the_user(run, tiny_folder, monkeypatch, bug, place):
    def fail(*_):
        raise bug("too many values to unpack")

    monkeypatch.setattr(f"fewbits.{place}", fail)
    with pytest.raises(bug, match="This is a bug in fewbits") as caught:
        run("quantize", tiny_folder, "-o", "out")
    assert "damaged" not in str(caught.value)
