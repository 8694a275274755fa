"""Calls every kernel on random shapes and formats, for `make sanitizers`.

python tests/helpers/random_calls.py SECONDS CORE runs them on that build of the core.
"""

import importlib.util
import itertools
import math
import random
import sys
import time

import torch
import transformers

if __name__ == "__main__":
    _spec = importlib.util.spec_from_file_location("fewbits.kernels._core", sys.argv[2])
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])

from architectures import DECODERS, HYBRIDS
from passes import logits_in_passes
from support import FORMATS, on_backend, random_codes, relative_error
from tiny import tiny_model

import fewbits as fb
from fewbits.inference.runners import graph_runner
from fewbits.kernels import cpu
from fewbits.numeric.rounding import ROUNDING_MODES

DTYPES = [*{fb.Format(each).dtype.name: 0 for each in FORMATS}, "e8m0", "int16", "int32", "fp32"]
SUPER_BLOCKS = [
    "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "int7:g64:scale=int5",
    "uint8:g128:offset:scale=uint7",
]  # fmt: skip
SOURCES = torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.int32, torch.int64


def size(draw, most=140):
    return draw.choice([1, 31, 32, 33, draw.randint(1, most), draw.randint(1, 4 * most)])


def casts(draw):
    x = torch.randn(draw.randint(0, 4), size(draw), dtype=torch.float64)
    x *= 10.0 ** torch.randint_like(x, -45, 40)
    x[:, 0] = draw.choice([0, math.inf, -math.inf, 2.0**63, -(2.0**31)])
    dtype = fb.as_dtype(draw.choice(DTYPES))
    if getattr(dtype, "nan_code", None) is not None:
        x[:, -1] = math.nan
    x, mode = x.to(draw.choice(SOURCES)), draw.choice(ROUNDING_MODES)
    return lambda: fb.cast(fb.cast(x, dtype, mode, True, torch.manual_seed(0)), "fp16").float()


def products(draw):
    rows, outputs, cols = draw.choice([1, 2, 9, 30]), size(draw, 20), size(draw)
    w = fb.quantize(
        torch.randn(outputs, cols), draw.choice(FORMATS), draw.choice(["nearest", "search"])
    )
    if draw.random() < 0.3:
        cols = size(draw, 300)
        w = random_codes(draw.choice(SUPER_BLOCKS), outputs, cols)
    elif draw.random() < 0.2:
        cols = 32 * draw.randint(1, 20)
        format = fb.Format(f"tcq{draw.randint(2, 5)}", residual=draw.choice([0, 0, 1, 4]))
        w = fb.quantize(torch.randn(outputs, cols), format)
    x, g, bias = torch.randn(rows, cols), torch.randn(rows, outputs), torch.randn(outputs)
    groups = "g16", "g32", "g48", "g256:scale=float32", "token"
    compute = draw.choice([None, None, "bf16", "tf32", *(f"int8:{group}" for group in groups)])
    if w.format.has_trellis:  # The back ends sum a rotation in other orders, and so round apart.
        fb.linear(x, w, compute=compute)
        compute = None
    if draw.random() < 0.2:  # for the sanitizers alone
        fb.linear(x * draw.choice([math.nan, math.inf, 1e-42]), w, compute=compute)

    def run():
        tiled, chosen = w.to(fb.packed).to(fb.tiled), torch.tensor([outputs - 1, 0])
        each = fb.linear(x, tiled, bias, compute), g @ tiled, tiled.dequantize()
        return torch.cat([t.flatten() for t in (*each, torch.embedding(tiled, chosen))])

    return run


def accumulators(draw):
    x, w = (
        torch.randn(2, draw.randint(1, 9), cols := size(draw, 10)),
        torch.randn(size(draw, 10), cols),
    )
    types = draw.choice([("fp16", "a100"), ("fp8:g32", "h100"), ("int8", "int16"), (None, "bf16")])
    return lambda: fb.linear(x, w, None, *types)


def caches(draw):
    config = transformers.LlamaConfig(num_hidden_layers=1, head_dim=draw.choice([16, 48, 64]))
    keys, values = torch.randn(2, draw.randint(1, 3), 2, size(draw, 10), config.head_dim)
    cache = fb.KVCache(config, draw.choice(["bf16", "fp8", "int8", "int4:g16"]))
    cache.update(keys, values, 0)
    assert relative_error(cache.layers[0].keys, keys) < 0.2


def wide_integers(draw):
    x = torch.randn(size(draw)) * 10.0 ** draw.randint(0, 10)
    return lambda: fb.cast(x, "int32")


def steps(draw):
    shape = draw.choice([(size(draw),), (draw.randint(1, 5), size(draw))])
    dtype, state = draw.choice(SOURCES[:3:2]), draw.choice(["fp32", "bf16", "fp8", "int8"])
    start, gradient = torch.randn(shape), torch.randn(shape) * 10.0 ** draw.randint(-40, 17)

    def run():
        p = torch.nn.Parameter(start.to(dtype, copy=True))
        optimizer, p.grad = fb.training.AdamW([p], state=state), gradient.to(dtype)
        for _ in range(3):
            optimizer.step()
        return p.detach()

    return run


def feedback(draw):
    """Error feedback, with its searches for a group's scale and for a trellis's path."""
    format = draw.choice([*FORMATS, *SUPER_BLOCKS, *(f"tcq{bits}" for bits in (2, 3, 4, 5))])
    cols = 32 * draw.randint(1, 6) if "tcq" in format else size(draw, 70)
    layer, x = torch.nn.Linear(cols, size(draw, 10)), torch.randn(draw.randint(1, 60), cols)
    fb.quantize_model(model := torch.nn.Sequential(layer), format, "gptq", x)
    assert model(x).isfinite().all()


def decoders(draw):
    kind, changes = draw.choice([*(DECODERS | HYBRIDS).values()])
    if draw.random() < 0.5:
        kind, heads = draw.choice(["llama", "qwen3", "mistral", "mixtral"]), draw.choice([1, 2, 3])
        changes = {
            "num_hidden_layers": 1, "num_key_value_heads": heads, "hidden_size": 60 * heads,
            "num_attention_heads": heads * draw.randint(1, 5), "intermediate_size": size(draw, 30),
            "head_dim": draw.choice([16, 48, 64]), "sliding_window": draw.choice([None, 5]),
        }  # fmt: skip
    model = tiny_model(kind, **changes)
    cache = draw.choice([None, "bf16", "fp8", "int8", "int4", "int3:g16"])
    cache = None if kind == "deepseek_v3" else cache
    weights = draw.choice([*FORMATS, *SUPER_BLOCKS])
    fb.quantize_model(model, fb.Recipe(weights, kv_cache=cache), "nearest")
    ids = torch.randint(256, (draw.randint(1, 3), draw.randint(1, 50)))
    mask = (torch.arange(ids.shape[1]) >= torch.randint(ids.shape[1], (len(ids), 1))).long()
    assert fb.generate(model, ids, 3, attention_mask=mask).shape[1] > ids.shape[1]
    if runner := graph_runner(model):
        lengths = [draw.randint(1, 200) for _ in ids]
        texts = [[draw.randrange(256) for _ in range(length + 16)] for length in lengths]
        passes = [lengths[0], *[0] * (len(ids) - 1)], [draw.randint(1, 16), *lengths[1:]]
        if kind != "gpt2":  # It has no positions beyond 128.
            assert all(x.isfinite().all() for x in logits_in_passes(runner, texts, lengths, passes))


def call_at_random(seed):
    """Compares with the reference, where there is a result to compare."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    others = accumulators, caches, wide_integers, decoders
    kind = draw.choices([casts, products, steps, feedback, *others], [8, 8, 3, 2, 1, 1, 1, 1])[0]
    with on_backend(draw.choice([*cpu.BACKENDS])):
        if not (run := kind(draw)):
            return
        actual = run()
    with on_backend("reference"):
        expected = run()
    if kind is products:
        assert relative_error(actual, expected) < 1e-4, seed
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=str(seed))


if __name__ == "__main__":
    assert cpu._core.__file__.endswith(sys.argv[2])
    end = time.monotonic() + float(sys.argv[1])
    for count in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
        torch.set_num_threads(1 + count % 3)
        call_at_random(count)
    print(f"{count + 1} random calls on {', '.join(cpu.BACKENDS)} found nothing")
