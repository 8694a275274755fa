"""torch's own operator samples, on packed tensors and on the values that they decode to.

As a script, it takes the samples to try for each operator and kind, and the cases for each sample.
"""

import faulthandler
import json
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

import torch
from oracles import rounded
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fewbits as fb


class Kind(NamedTuple):
    dtype: torch.dtype
    pack: Callable
    round: Callable | None = None  # to the storage dtype, if unscaled


def transposed(x):
    return fb.quantize(x.mT, "int8:g4:asym").mT if x.ndim > 1 else fb.quantize(x, "int8:g4:asym")


def sliced(x):
    """A view that starts in the middle of its storage."""
    rows = torch.stack([torch.ones_like(x), x])
    return fb.quantize(rows if x.ndim else rows[:, None], "int8:g4")[1].view(x.shape)


def to_e4m3(x):
    return torch.as_tensor(rounded(fb.float8_e4m3fn, x.double().numpy())).to(x.dtype)


KINDS = {
    "int4:g32": Kind(torch.float32, lambda x: fb.quantize(x, "int4:g32")),
    "transposed": Kind(torch.float32, transposed),
    "sliced": Kind(torch.float32, sliced),
    "tiled": Kind(torch.float32, lambda x: fb.quantize(x, "int8:g32").to(fb.tiled)),
    "bfloat16": Kind(torch.bfloat16, lambda x: fb.quantize(x, "nf4:g64")),
    "e4m3": Kind(torch.float32, lambda x: fb.cast(x, "e4m3"), to_e4m3),
    "int4": Kind(torch.int8, lambda x: fb.cast(x, "int4"), lambda x: (x + 8) % 16 - 8),
    "uint4": Kind(torch.uint8, lambda x: fb.cast(x, "uint4"), lambda x: x % 16),
}
PLACES = {"first": slice(1), "others": slice(1, None), "all": slice(None), "none": slice(0)}

# Where an operand is unscaled, the results of these are rounded to the promoted type.
ROUNDED = {
    "add", "sub", "rsub", "mul", "div", "true_divide", "neg", "abs", "bitwise_not", "__radd__",
    "__rsub__", "__rmul__", "__rdiv__",
}  # fmt: skip
# These sum narrow integers in int32, where torch's int8 wraps around.
WIDENED = {
    "matmul", "__rmatmul__", "mm", "bmm", "mv", "dot", "vdot", "inner", "outer", "kron", "cross",
    "linalg.cross", "tensordot", "addmm", "addbmm", "baddbmm", "addmv", "addr", "addcmul",
    "linalg.multi_dot", "nn.functional.linear", "nn.functional.bilinear", "index_add",
    "scatter_add", "scatter_reduce", "einsum", "put", "index_put",
}  # fmt: skip
ATTENTION = "nn.functional.scaled_dot_product_attention"
# Their results hold whatever was in memory.
UNINITIALIZED = {"empty_like", "new_empty", "new_empty_strided", "empty", "empty_permuted"}
# All that may raise though torch has an answer, besides a write of what the format cannot hold.
REFUSED = {
    # They would change the sizes, the strides or the dtype that a storage is read with.
    "in place": {
        "as_strided", "resize_", "resize_as_", "squeeze", "t", "transpose", "unsqueeze",
        "view_as_complex", "lu",
    },
}  # fmt: skip


class Case(NamedTuple):
    kind: str
    variant: str
    place: str
    mode: str


def cases_of(op, kind):
    if (op.name, kind) == (ATTENTION, "bfloat16"):
        return []  # torch widens the operands, and softmax magnifies the rounding that this skips
    variants = ["function"]
    variants += ["method"] * bool(op.method_variant) + ["in place"] * bool(op.inplace_variant)
    if op.name in WIDENED and not KINDS[kind].dtype.is_floating_point:
        # tests/tensors/test_integer_sums.py has the other variants.
        return [Case(kind, "in place", place, "usual") for place in PLACES if op.inplace_variant]
    variants += ["out", "packed out", "empty packed out"] * op.supports_out
    cases = []
    for variant, place in product(variants, PLACES):
        if place != "none" or "packed" in variant:
            cases += [Case(kind, variant, place, mode) for mode in ("usual", "inference")]
    if op.supports_autograd and KINDS[kind].dtype.is_floating_point:
        cases += [Case(kind, "function", place, "gradient") for place in ("first", "others", "all")]
    return cases


def can_pack(x, kind):
    if not isinstance(x, torch.Tensor) or x.dtype != kind.dtype or x.layout != torch.strided:
        return False
    return bool(kind.round or x.isfinite().all())


def decoded(x):
    if isinstance(x, fb.Tensor):
        x = x.dequantize()
    return x.detach().to_dense() if isinstance(x, torch.Tensor) else x


def twin(q):
    """A plain tensor with the values, the strides and the storage of a packed one."""
    count = q.storage_offset() + q.numel() if q.numel() else 0
    storage = q.as_strided((count,), (1,), 0).dequantize().clone()
    return storage.as_strided(q.shape, q.stride(), q.storage_offset()).detach()


def operands(leaves, kind, place):
    """The arguments with some tensors packed, and the same values with none."""
    packable = [i for i, x in enumerate(leaves) if can_pack(x, kind)]
    chosen = packable[PLACES[place]]
    if place != "none" and (not chosen or (place == "all" and len(chosen) == 1)):
        return None
    ours, theirs = [], []
    for i, x in enumerate(leaves):
        if i in chosen:
            ours.append(kind.pack(x.detach()))
            theirs.append(twin(ours[-1]))
            continue
        if i in packable and kind.round:
            # A 0-d operand is rounded to the other's type, which then changes nothing.
            x = decoded(kind.pack(x))
        for side in ours, theirs:
            side.append(x.detach().clone() if isinstance(x, torch.Tensor) else x)
    return ours, theirs


def call(function, leaves, spec, **more):
    args, kwargs = tree_unflatten(leaves, spec)
    torch.default_generator.manual_seed(0)
    return function(*args, **kwargs | more)


def assert_close(actual, expected, source=torch.float32, relative=1e-5):
    actual, expected = decoded(actual), decoded(expected)
    if not isinstance(expected, torch.Tensor):
        assert actual == expected or (actual != actual and expected != expected)
        return
    tolerance = {}
    if (expected.is_floating_point() or expected.is_complex()) and expected.numel():
        # Sums may be taken in another order, and a scaled tensor is widened without rounding.
        relative = 2e-2 if 2 in (expected.itemsize, source.itemsize) else relative
        largest = float(expected.to(torch.complex128).abs().nan_to_num(0, 0, 0).max())
        tolerance = {"rtol": relative, "atol": relative * largest}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def assert_written(target, expected, before, kind):
    """The target holds `expected` as its format would. An unchanged group may stay as it was."""
    if not isinstance(target, fb.Tensor):
        return assert_close(target, expected, kind.dtype)
    assert target.shape == expected.shape
    actual, expected = decoded(target), expected.detach()
    if kind.round:
        return assert_close(actual, kind.round(expected))
    is_same = expected == before.to(expected.dtype)
    written = decoded(kind.pack(before.where(is_same, expected))).to(expected.dtype)
    return assert_close(actual, expected.where(is_same & (actual == expected), written))


def unrounded(x):
    """A copy of the values, which a scaled tensor holds more finely than a dtype of 16 bits."""
    is_narrow = isinstance(x, fb.Tensor) and x.itemsize == 2
    return decoded(x.float() if is_narrow else x).clone()


def gradients(result, leaves):
    results = [r for r in tree_leaves(result) if isinstance(r, torch.Tensor) and r.requires_grad]
    results = [r.to_dense() for r in results]
    weights = [torch.linspace(-1, 2, r.numel()).view(r.shape).to(r.dtype) for r in results]
    inputs = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    return torch.autograd.grad(results, inputs, weights, allow_unused=True) if results else ()


def check(op, sample, case):
    """Whether the case was compared, refused, or not one that torch has an answer to."""
    kind = KINDS[case.kind]
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    if not (both := operands(leaves, kind, case.place)):
        return None
    ours, theirs = both
    function = {"method": op.method_variant, "in place": op.inplace_variant}.get(case.variant, op)
    if case.mode == "gradient":
        for x, original in zip(ours + theirs, leaves * 2, strict=True):
            if isinstance(x, torch.Tensor):
                x.requires_grad_(original.requires_grad)
    before = [unrounded(x) if isinstance(x, torch.Tensor) else x for x in ours]
    our_out = their_out = {}
    try:
        if "out" in case.variant:
            model = call(function, operands(leaves, kind, case.place)[1], spec)
            pairs = [outputs(x, kind, case.variant) for x in tree_leaves(model)]
            is_one = isinstance(model, torch.Tensor)
            our_out, their_out = ({"out": o[0] if is_one else o} for o in zip(*pairs, strict=True))
            if "packed" in case.variant and not any(isinstance(a, fb.Tensor) for a, _ in pairs):
                return None
        else:
            pairs = []
        expected = call(function, theirs, spec, **their_out)
        expected_gradients = gradients(expected, theirs) if case.mode == "gradient" else ()
    except Exception:
        return "no answer"
    written = [*zip(ours, theirs, before, strict=True)]
    written += [(a, b, torch.zeros_like(b)) for a, b in pairs]

    try:
        actual = call(function, ours, spec, **our_out)
    except (RuntimeError, ValueError) as error:
        if not may_refuse(op, case, written, str(error)):
            raise
        return "refused"

    results = [*zip(tree_leaves(actual), tree_leaves(expected), strict=True)]
    if op.name in UNINITIALIZED:
        assert [(a.shape, a.dtype) for a, _ in results] == [(b.shape, b.dtype) for _, b in results]
        return "compared"
    is_rounded = kind.round and op.name in ROUNDED
    for a, b, old in written:
        if isinstance(a, torch.Tensor):
            if is_rounded and any(a is out for out, _ in pairs) and is_narrow(op, ours, spec):
                b = kind.round(b)
            assert_written(a, b, old, kind)
    for a, b in results:
        targets = [mine for mine, its, _ in written if its is b and isinstance(b, torch.Tensor)]
        if targets and a is targets[0]:
            continue
        assert not targets or case.variant in ("function", "method"), "it returned another tensor"
        b = kind.round(b.detach()) if is_rounded and isinstance(a, fb.Tensor) else b
        assert_close(a, b, kind.dtype)
    if case.mode == "gradient":
        # The gradient of softmax cancels, so torch's own is up to 4e-5 away from float64's.
        relative = 1e-4 if op.name == ATTENTION else 1e-5
        for a, b in zip(gradients(actual, ours), expected_gradients, strict=True):
            assert_close(a, b, kind.dtype, relative)
    return "compared"


def is_narrow(op, leaves, spec):
    return isinstance(call(op, leaves, spec), fb.Tensor)


def outputs(like, kind, variant):
    """An `out` argument for each side."""
    plain = torch.zeros(0 if "empty" in variant else like.shape, dtype=like.dtype)
    if "packed" in variant and can_pack(plain, kind):
        packed = kind.pack(plain)
        return packed, twin(packed)
    return plain, plain.clone()


def loses_most(target, expected, kind):
    """Whether rounding would leave the values further from `expected` than half of the change."""
    before, after = decoded(target).float(), decoded(kind.pack(expected.detach())).float()
    return (after - expected).norm() > (before - expected).norm() / 2


def may_refuse(op, case, written, message):
    targets = [(a, b) for a, b, _ in written if isinstance(a, fb.Tensor)]
    if "non-finite" in message:
        return any(not b.isfinite().all() for _, b in targets)
    if "would lose most" in message:
        return any(loses_most(a, b, KINDS[case.kind]) for a, b in targets)
    if "cannot resize" in message:
        return any(a.shape != b.shape for a, b in targets)
    return any(reason in message and op.name in names for reason, names in REFUSED.items())


def trials(op, samples_each):
    """So many seeded samples of each kind, each with its cases in a seeded order."""
    chance, samples = random.Random(op.full_name), {}
    for name, kind in KINDS.items():
        if not op.supports_dtype(kind.dtype, "cpu"):
            continue
        if kind.dtype not in samples:
            with_gradient = op.supports_autograd and kind.dtype.is_floating_point
            # `op.sample_inputs` inspects the stack, which takes longer than all the comparisons.
            samples[kind.dtype] = [*op.sample_inputs_func(op, "cpu", kind.dtype, with_gradient)]
        cases, pool = cases_of(op, name), samples[kind.dtype]
        for sample in chance.sample(pool, min(samples_each, len(pool))):
            yield sample, chance.sample(cases, len(cases))


def sweep(op, samples_each, cases_each):
    counts, faults = Counter(), []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for sample, cases in trials(op, samples_each):
            done = 0
            for case in cases:
                try:
                    with torch.inference_mode() if case.mode == "inference" else nullcontext():
                        outcome = check(op, sample, case)
                except Exception as error:
                    outcome = "fault"
                    faults.append(f"{case}: {error!r:.300} on {sample.summary():.200}")
                if outcome:
                    counts[outcome] += 1
                    done += outcome != "no answer"
                if done == cases_each:
                    break
    return counts, faults


def main(samples_each, cases_each, part=0, parts=1):
    from torch.testing._internal.common_methods_invocations import op_db

    faulthandler.enable()
    counts, faults = Counter(), []
    for op in op_db[part::parts]:
        print(op.full_name, file=sys.stderr, flush=True)  # which names the cause of a crash
        own, found = sweep(op, samples_each, cases_each)
        counts.update(own, operators=1, **{"operators compared": int(own["compared"] > 0)})
        faults += [f"{op.full_name} {fault}" for fault in found]
    print(json.dumps({"counts": counts, "faults": faults}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
