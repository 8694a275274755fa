"""Mutates what our parsers read. Each must take it, or refuse it with a message, and quickly.

python tests/fuzz.py SECONDS [PARSER ...] runs each for so long, and prints what else happened.
"""

import copy
import itertools
import json
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
from support import FORMATS
from tiny import byte_tokenizer, tiny_model, trained_tokenizer

import fewbits as fb
from fewbits.checkpoints.inspection import listing_of
from fewbits.cli.main import main as command
from fewbits.cli.render.listing import as_document
from fewbits.errors import UserError
from fewbits.numeric.recipes import format_for

WORDS = [
    *[
        "0",
        "-1",
        "1",
        "9",
        "64",
        "4294967296",
        "1e400",
        "nan",
        "inf",
        "-0",
        "1e-50",
        ":",
        ",",
        "[",
        "]",
        "=",
        ".",
        "*",
        "?",
        '"',
        "'",
        "x",
        "g",
        "#",
        "{",
        "}",
        "\\",
    ],
    *[
        "asym",
        "dq",
        "offset",
        "scale=",
        "none",
        "tensor",
        "token",
        "bool",
        "float64",
        "uint64",
        "e8m0",
        "mxfp4",
        "auto",
        "h100",
    ],
    *("\n", "\0", " ", "\ud800", "İ", "²", "9" * 5000, "[" * 3000, "codebook[", "float9_e8m0"),
]
VALUES = [
    None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 0.5, float("nan"), "", "int4", "uint8", "../x",
    [], [[]], [0], [1, 1], [2**40, 2**40], [0, 2**62], ["codes"], {}, {"a": 1},
]  # fmt: skip
_PATIENCE = 20  # seconds


def mutated_text(draw, text):
    pieces = re.findall(r"\d+|[a-z]+|.", text, re.DOTALL)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(pieces) + 1)
        pieces[at : at + draw.randint(0, 2)] = draw.choices(
            draw.choice([WORDS, pieces or WORDS]), k=draw.randint(0, 2)
        )
    return "".join(pieces)


def mutated_json(draw, value):
    if isinstance(value, dict | list) and value and draw.random() < 0.93:
        value = copy.copy(value)
        key = draw.choice([*value] if isinstance(value, dict) else range(len(value)))
        if draw.random() < 0.1:
            del value[key]
        else:
            value[key] = mutated_json(draw, value[key])
        return value
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mutated_json(draw, json.loads(value)))
    is_text = isinstance(value, str) and draw.random() < 0.6
    return mutated_text(draw, value) if is_text else draw.choice(VALUES)


def formats(_):
    def trial(draw):
        own = "float8_e3m4:g16:scale=e5m2:dq", "int4:g32:offset", fb.float_dtype(3, 2, bias=5).name
        format = fb.Format(mutated_text(draw, draw.choice([*FORMATS, *own])))
        assert fb.Format(str(format)) == format
        fb.quantize(torch.linspace(0, 2, 15).view(3, 5), format).dequantize()

    return trial


def recipes(folder):
    overrides = {"*.down_proj": "int8:g64:asym", "lm_head": None}
    fb.Recipe("nf4", compute="fp8", accumulate="h100", kv_cache="int4", overrides=overrides).save(
        folder / "seed"
    )
    text = (folder / "seed").read_text()

    def trial(draw):
        (folder / "recipe").write_bytes(mutated_text(draw, text).encode(errors="surrogatepass"))
        recipe = fb.Recipe.load(folder / "recipe")
        format_for(recipe, ["model.layers.0.mlp.down_proj"], False)
        recipe.save(folder / "again", overwrite=True)
        assert fb.Recipe.load(folder / "again") == recipe

    return trial


def _mutate_header(draw, path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if draw.random() < 0.8:
        header["__metadata__"] = mutated_json(draw, header["__metadata__"])
    else:
        header = mutated_json(draw, header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def tensors(folder):
    each = {
        f: fb.quantize(torch.randn(4, 40), f)
        for f in ("int4:asym", "nvfp4", "fp8:2x16", "e4m3:none")
    }
    fb.save_tensors(
        each | {"folded": fb.quantize(torch.ones(4, 40), "nf4").view(4, 8, 5)}, folder / "seed"
    )

    def trial(draw):
        _mutate_header(draw, path := Path(shutil.copy(folder / "seed", folder / "x.safetensors")))
        if draw.random() < 0.5:
            json.dumps(as_document(listing_of(str(path)), True))
            return
        for tensor in fb.load_tensors(path).values():
            assert tensor.float().numel() == tensor.numel()

    return trial


def models(folder):
    model = tiny_model(num_hidden_layers=1, vocab_size=600)
    fb.quantize_model(model, fb.Recipe(embeddings="int8", overrides={"*.o_proj": "int8"}))
    fb.save_model(model, folder / "fewbits", tokenizer=byte_tokenizer())
    trained_tokenizer("gpt-2").save_pretrained(folder / "fewbits")
    for kind in "compressed-tensors", "gguf":
        assert not command(
            ["convert", f"{folder}/fewbits", f"--to={kind}", f"--output={folder}/{kind}", "--json"]
        )
    gguf = (folder / "gguf").read_bytes()
    keys = [found.end() for found in re.finditer(rb"(llama|general|blk|tokenizer)\.[\w.]+", gguf)]

    def trial(draw):
        if (kind := draw.choice(["fewbits", "compressed-tensors", "gguf"])) == "gguf":
            at, data = draw.choice([4, *keys]) + draw.randint(-4, 28), bytearray(gguf)
            data[at] = draw.choice([0, 1, 8, 9, 127, 255, draw.randrange(256)])
            (path := folder / "x.gguf").write_bytes(data)
        else:
            path = shutil.copytree(folder / kind, folder / "x", dirs_exist_ok=True)
            config = json.loads((path / "config.json").read_text())
            config["quantization_config"] = mutated_json(draw, config["quantization_config"])
            if kind == "fewbits" and draw.random() < 0.5:
                _mutate_header(draw, path / "model.safetensors")
            else:
                (path / "config.json").write_text(json.dumps(config))
        if draw.random() < 0.4:
            json.dumps(as_document(listing_of(str(path)), True))
        else:
            fb.load_model(path)(torch.tensor([[0, 1]]))

    return trial


PARSERS = {each.__name__: each for each in (formats, recipes, tensors, models)}


def _give_up(*_):
    raise SystemError(f"no answer in {_PATIENCE} s")


def findings(parser, seeds):
    """By the line of ours that failed otherwise than with a message, one seed and its error."""
    found = {}
    signal.signal(signal.SIGALRM, _give_up)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        trial = PARSERS[parser](Path(scratch))
        for seed in seeds:
            signal.alarm(_PATIENCE)
            try:
                trial(random.Random(seed))
            except (UserError, OSError):
                pass
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = next((f for f in reversed(frames) if "/fewbits/" in f.filename), frames[-1])
                found.setdefault(f"{last.filename}:{last.lineno}", (seed, repr(error)[:200]))
            finally:
                signal.alarm(0)
    return found


def main(seconds, *parsers):
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    failures = 0
    for parser in parsers or PARSERS:
        end, seeds = time.monotonic() + float(seconds), itertools.count()
        found = findings(
            parser, itertools.takewhile(lambda _, end=end: time.monotonic() < end, seeds)
        )
        print(f"{parser}: {next(seeds) - 1} inputs, {len(found)} findings", flush=True)
        for place, (seed, error) in found.items():
            print(f"  {place}, seed {seed}: {error}", flush=True)
        failures += len(found)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
