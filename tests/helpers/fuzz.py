"""Mutates what our parsers read. Each must take it, or refuse it with a message, and quickly.

python tests/helpers/fuzz.py SECONDS [PARSER ...] runs each, and prints any other outcome.
"""

import contextlib
import copy
import io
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
from functools import partial
from pathlib import Path

import gguf
import strangers
import torch
from scripted import TEMPLATES, tool
from served import app_of, language_model
from starlette.testclient import TestClient
from support import FORMATS
from tiny import byte_tokenizer, tiny_model, trained_tokenizer

import fewbits as fb
from fewbits.checkpoints.inspection import listing_of
from fewbits.cli.main import main as command
from fewbits.cli.render.listing import as_document
from fewbits.errors import UserError
from fewbits.numeric.budgets import as_budget, format_size
from fewbits.numeric.recipes import format_for
from fewbits.workflows.corpus import Corpus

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


def mutated_gguf(draw, whole):
    """Changes one byte near a key or a tensor's name."""
    names = re.finditer(rb"(llama|qwen2|split|general|blk|tokenizer)\.[\w.]+", whole)
    at = draw.choice([4, *(found.end() for found in names)]) + draw.randint(-4, 28)
    data = bytearray(whole)
    data[at] = draw.choice([0, 1, 8, 9, 127, 255, draw.randrange(256)])
    return data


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


def _inspect_or_run(draw, path):
    if draw.random() < 0.4:
        json.dumps(as_document(listing_of(str(path)), True))
    else:
        fb.load_model(path)(torch.tensor([[0, 1]]))


def models(folder):
    model = tiny_model(num_hidden_layers=1, vocab_size=600)
    fb.quantize_model(model, fb.Recipe(embeddings="int8", overrides={"*.o_proj": "int8"}))
    fb.save_model(model, folder / "fewbits", tokenizer=byte_tokenizer())
    trained_tokenizer("gpt-2").save_pretrained(folder / "fewbits")
    for kind in "compressed-tensors", "gguf":
        assert not command(
            ["convert", f"{folder}/fewbits", f"--to={kind}", f"--output={folder}/{kind}", "--json"]
        )
    whole = (folder / "gguf").read_bytes()

    def trial(draw):
        if (kind := draw.choice(["fewbits", "compressed-tensors", "gguf"])) == "gguf":
            (path := folder / "x.gguf").write_bytes(mutated_gguf(draw, whole))
        else:
            path = shutil.copytree(folder / kind, folder / "x", dirs_exist_ok=True)
            config = json.loads((path / "config.json").read_text())
            config["quantization_config"] = mutated_json(draw, config["quantization_config"])
            if kind == "fewbits" and draw.random() < 0.5:
                _mutate_header(draw, path / "model.safetensors")
            else:
                (path / "config.json").write_text(json.dumps(config))
        _inspect_or_run(draw, path)

    return trial


def foreign(folder):
    writers = {
        "gptq": partial(strangers.write_gptq, shuffled=True),
        "awq": strangers.write_awq,
        "fp8": strangers.write_block_fp8,
        "nf4": partial(strangers.write_bitsandbytes, nested=True),
    }
    for name, write in writers.items():
        write(folder / name)

    def trial(draw):
        path = shutil.copytree(folder / draw.choice([*writers]), folder / "x", dirs_exist_ok=True)
        if draw.random() < 0.5:
            config = json.loads((path / "config.json").read_text())
            config["quantization_config"] = mutated_json(draw, config["quantization_config"])
            (path / "config.json").write_text(json.dumps(config))
        else:
            strangers.edit_tensors(path, partial(_one_tensor_changed, draw))
        _inspect_or_run(draw, path)

    return trial


def _one_tensor_changed(draw, tensors):
    x = tensors[name := draw.choice(sorted(key for key in tensors if "proj" in key))]
    noise = torch.tensor([draw.randrange(256) for _ in range(x.nbytes)], dtype=torch.uint8)
    shapes = x.flatten(), x[None], x.flatten()[:0], x.flatten()[:1].sum() if x.itemsize > 1 else x
    others = x[:-1], x[..., :-1], x.double(), x.to(torch.int16), noise.view(x.dtype).view(x.shape)
    return {name: draw.choice([None, *shapes, *others])}


def split_files(folder):
    strangers.write_gguf(folder / "whole.gguf", gguf.GGMLQuantizationType.Q4_0)
    parts = {
        path: path.read_bytes() for path in strangers.split(folder / "whole.gguf", folder / "m")
    }

    def trial(draw):
        changed = draw.choice([*parts])
        for path, data in parts.items():
            path.write_bytes(mutated_gguf(draw, data) if path == changed else data)
        _inspect_or_run(draw, draw.choice([*parts]))

    return trial


def templates(folder):
    """Mutates the file that --like takes. The command raises only for a bug."""
    tiny_model(num_hidden_layers=1, vocab_size=600).save_pretrained(folder / "model")
    trained_tokenizer("gpt-2").save_pretrained(folder / "model")
    convert = "convert", f"{folder}/model", "--overwrite", "--json"
    assert not command([*convert, "--to=gguf", f"--output={folder}/seed.gguf"])
    whole = (folder / "seed.gguf").read_bytes()

    def trial(draw):
        (folder / "x.gguf").write_bytes(mutated_gguf(draw, whole))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            command([*convert, f"--like={folder}/x.gguf", f"--output={folder}/out.gguf"])

    return trial


def budgets(_):
    def trial(draw):
        size = mutated_text(draw, draw.choice(["90MB", "1.5 GiB", "q4_k_m", "1e9"]))
        budget = as_budget(size, None, None)
        assert budget.file_type or format_size(budget.bytes)

    return trial


_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "", "tool_calls": [
        {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    ]},
    {"role": "tool", "content": "3", "tool_call_id": "1"},
]  # fmt: skip


def corpora(folder):
    records = [
        {"text": "A tensor."},
        {"messages": _CHAT},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
        {"prompt": _CHAT[:1], "completion": _CHAT[2:3]},
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
    ]
    tokenizer = byte_tokenizer()

    def trial(draw):
        text = json.dumps(mutated_json(draw, draw.choice(records)))
        text = mutated_text(draw, text) if draw.random() < 0.2 else text
        (path := folder / "x.jsonl").write_bytes(text.encode(errors="surrogatepass"))
        Corpus(path).ids(tokenizer, 1000)

    return trial


def requests(folder):
    """Mutates a request to the server, which runs in this process and opens no port."""
    model, tokenizer = (
        fb.quantize_model(tiny_model(num_hidden_layers=1, max_position_embeddings=1024)),
        byte_tokenizer(),
    )
    tokenizer.chat_template = TEMPLATES["Qwen XML"]
    app = app_of(language_model(model, tokenizer, 1024, "lookup").thing)
    client = TestClient(app, "http://localhost", headers={"Content-Type": "application/json"})
    shared = {
        "model": "m", "max_tokens": 3, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1,
        "seed": 1, "n": 2, "stop": ["ab", "c"], "logit_bias": {"65": 2}, "presence_penalty": 1,
        "repetition_penalty": 1.2, "stream": False,
    }  # fmt: skip
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    sent_back = [
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call], "annotations": []},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "42"}]},
    ]
    tools = [tool("f", True, ["a"], a={"enum": ["x", None]}, b={"$ref": "#/properties/a"})]
    schema, asked = tools[0]["function"]["parameters"], [{"role": "user", "content": "Hi"}]
    formatted = {"type": "json_schema", "json_schema": {"schema": schema}}
    items = [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}]
    items += [{"type": "function_call_output", "call_id": "1", "output": "42"}]
    blocks = [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]
    turns = [*asked, {"role": "assistant", "content": blocks}]
    turns += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]}]
    flat = [{"type": "function", **tools[0]["function"]}]
    seeds = [
        (
            "chat/completions",
            {"messages": asked, "tools": tools, "tool_choice": "required", "max_tokens": 60},
        ),
        ("chat/completions", {"messages": asked, "response_format": formatted, "max_tokens": 9}),
        ("completions", {"prompt": "A", "grammar": 'start: "a" /[bc]+/'}),
        (
            "responses",
            {"input": asked + items, "tools": flat, "max_output_tokens": 3, "stream": True},
        ),
        (
            "messages",
            {"messages": turns, "tools": [{"name": "f", "input_schema": schema}], "max_tokens": 3},
        ),
        ("completions", shared | {"prompt": "A tensor", "echo": True, "logprobs": 2}),
        ("completions", shared | {"prompt": [[1, 2], [3]], "stream": True}),
        ("chat/completions", shared | {"messages": _CHAT, "logprobs": True, "top_logprobs": 2}),
        ("chat/completions", shared | {"messages": sent_back, "reasoning_effort": "none"}),
    ]

    def trial(draw):
        route, body = draw.choice(seeds)
        response = client.post(f"/v1/{route}", content=json.dumps(mutated_json(draw, body)))
        assert response.status_code in (200, 400, 404, 413), response.text
        assert "server_error" not in response.text, response.text

    return trial


_ALL = (
    formats,
    recipes,
    budgets,
    corpora,
    requests,
    tensors,
    models,
    foreign,
    split_files,
    templates,
)
PARSERS = {each.__name__: each for each in _ALL}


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
