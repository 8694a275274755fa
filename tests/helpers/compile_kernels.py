"""Compiles the Triton kernels with the arguments of real calls, without needing a GPU.

`python tests/helpers/compile_kernels.py 90 [CASE ...]` compiles for sm_90, and prints a line of
JSON for each kernel.
"""

import json
import os
import re
import sys
from unittest.mock import Mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

import fewbits as fb
from fewbits.kernels import backends
from fewbits.kernels.base.interface import NEAREST, Rounding, Scaling
from fewbits.kernels.ops import triton_attention, triton_linear, triton_norms
from fewbits.kernels.ops.cache import cache_codec
from fewbits.kernels.ops.trellis import search_trellis
from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.triton import adamw, backend, launch
from fewbits.runtime.steps import Norm
from fewbits.tensors.core.tensor import Cell, wrap
from fewbits.tensors.core.weights import storage_of


def weight(format, dtype=torch.bfloat16, shape=(8192, 8192)):
    """Returns an uninitialized packed weight."""
    return wrap(Cell(Encoded.empty(fb.Format(format), shape, torch.device("cpu"))), dtype)


def product(format, rows, compute=None, dtype=torch.bfloat16, shape=(8192, 8192)):
    """Returns a function that runs a linear layer on `rows` rows."""
    x = torch.empty(rows, shape[1], dtype=dtype)
    return lambda: fb.linear(x, weight(format, dtype, shape), x.new_empty(shape[0]), compute)


def cases():
    """Returns, by name, functions that together launch every kernel."""
    kernels, x = backend.TritonBackend(), torch.zeros(64, 4096)
    ones = torch.ones(64, 128)
    scaling, packed = Scaling(ones, ones, 32), torch.zeros(64, 4096, dtype=torch.uint8)

    def step(state, dtype):
        parameter = torch.nn.Parameter(x.to(dtype))
        parameter.grad = torch.ones_like(parameter)
        fb.training.AdamW([parameter], state=state).step()

    def attend(format, dims):
        numbers, codec = torch.zeros(2, 3, dtype=torch.int64), cache_codec(fb.Format(format), dims)
        layer = triton_attention.PagedLayer(codec, (2, 4, 8, 96), 0, numbers, numbers)
        layer.append(torch.zeros(2, 2, 8, dims, dtype=layer.input_dtype))
        queries = torch.zeros(
            2, 32, dims, dtype=torch.float32 if format == "fp32" else torch.bfloat16
        )
        layer.attend(queries, queries.flatten(1), 1, numbers, 0.1, None, 0, 30.0, torch.zeros(32))

    def normalize():
        heads, norm = x.view(64, 32, 128), Norm(True, x[0], x[0], 1e-5)
        triton_norms.normalize(heads, norm, heads.bfloat16(), ones.view(2, 64, 64))

    def project(kind, activation, is_short):
        rows, packed = (
            x.bfloat16(),
            triton_linear.Weight.of(storage_of(weight("tcq4", shape=(64, 4096)))),
        )
        then = triton_linear.Epilogue(kind, activation, 0.5)
        triton_linear.on_tensor_cores(rows, packed, None, rows[:, :64], is_short, then=then)

    return {
        "gate": lambda: project("gate", "gelu", True),
        "residual": lambda: project("add", "none", False),
        "attention": lambda: attend("bf16", 128),
        "int4 cache": lambda: attend("int4:g32", 64),
        "norm": normalize,
        "longest heads": lambda: attend("fp32", 256),
        "trellis search": lambda: search_trellis(x, x, fb.as_dtype("tcq4"), x[:, 0], x[:, :64]),
        "cast to e4m3": lambda: kernels.encode(x, fb.float8_e4m3fn, None, NEAREST),
        "stochastic": lambda: kernels.encode(
            x, fb.float6_e3m2fn, None, Rounding("stochastic", False, 1 << 40)
        ),
        "to nf4": lambda: kernels.encode(x, fb.nf4, scaling._replace(zero_point=None), NEAREST),
        "to int5": lambda: kernels.encode(x, fb.int5, scaling, Rounding("up")),
        "fp16 to e8m0": lambda: kernels.convert(
            packed, 2048, fb.float16, fb.float8_e8m0fnu, NEAREST
        ),
        "decode": lambda: kernels.decode(packed[:, :1536], 4096, fb.int3, scaling),
        "extents": lambda: kernels.extents(x, 32),
        "residuals": lambda: kernels.residuals(x, fb.int4, scaling, x[0]),
        "int8 state": lambda: step("int8", torch.float32),
        "fp8 state": lambda: step("fp8", torch.bfloat16),
        "bf16 state": lambda: step("bf16", torch.float32),
        "int4, 1 row": product("int4", 1),
        "nf4, 1 row": product("nf4:dq", 1, dtype=torch.float16),
        "int4, 16 rows": product("int4", 16),
        "tcq3, 1 row": product("tcq3", 1, dtype=torch.float32),
        "iq4, 16 rows": product("iq4", 16),
        "mxfp4, 16 rows": product("mxfp4", 16, dtype=torch.float16),
        "fp8, many rows": product("fp8:128x128", 512),
        "ragged": product("int3:g20:asym", 5, "tf32", torch.float32, (45, 300)),
        "odd groups": product("int3:g48:asym", 16),
        "tcq5, 16 rows": product("tcq5", 16),
        "q4_k, 128 rows": product("q4_k", 128),
        "int8 compute": product("iq4", 16, "int8:g32"),
        "int8 compute, 5 bits": product("int5:g128", 3, "int8:g32", torch.float32, (9, 530)),
        "fp8 compute": product("fp8", 128, "fp8"),
        "one column": lambda: (
            kernels.decode(packed[:1, :1], 1, fb.int3, None),
            kernels.extents(x[:1, :1], 1),
        ),
        "backward": lambda: torch.empty(256, 8192, dtype=torch.bfloat16) @ weight("nf4"),
    }


def main(architecture, *names, report=None):
    """Compiles the named cases, or all of them, and passes each binary to `report` if given."""

    def compile_instead(kernel, _, *args, **constants):
        constants.setdefault("enable_fp_fusion", True)  # The real `launch` does the same.
        binary = kernel.warmup(*args, grid=(1,), **constants)
        ptx = binary.asm["ptx"]
        facts = {
            "case": case,
            "kernel": kernel.fn.__name__,
            "cubin": len(binary.asm["cubin"]),
            "shared": binary.metadata.shared,
            "tensor cores": sorted({*re.findall(r"mma\S*\.(bf16|f16|tf32|s8|e4m3)\b", ptx)}),
            "waits": "griddepcontrol.wait" in ptx,
            "flushes": ".ftz" in ptx,
        }
        print(json.dumps(facts), flush=True)
        if report:
            report(binary)

    target = GPUTarget("cuda", architecture, 32)
    answers = {"get_current_target": target, "get_current_device": 0, "get_current_stream": 0}
    triton.runtime.driver.set_active(Mock(**{f"{k}.return_value": v for k, v in answers.items()}))
    for module in adamw, backend, launch, triton_attention, triton_linear, triton_norms:
        module.launch = compile_instead
    triton_linear.capability = lambda _: divmod(architecture, 10)
    triton_linear.sm_count = lambda _: 132  # the count of an H100
    backends._ON_CPU[backends.TRITON] = backend.TritonBackend()
    os.environ["FEWBITS_ISA"] = backends.TRITON
    for case, run in cases().items():
        if case in names or not names:
            run()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
