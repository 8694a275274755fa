"""Times the GPU back end against torch's own kernels, with CUDA graphs on both sides.

--rehearse runs every step in miniature, in Triton's interpreter. Its times mean nothing.
"""

import argparse
import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from tables import print_header, print_row
from timing import Work, in_sequence, require_close

import fewbits as fb
from fewbits.inference.runners import graph_runner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rehearse", action="store_true")
IS_REAL = not parser.parse_args().rehearse
if IS_REAL and not torch.cuda.is_available():
    parser.error("torch finds no CUDA device")
DEVICE, SIZE = ("cuda", 8192) if IS_REAL else ("cpu", 64)
ROTATED_BYTES = 400e6 if IS_REAL else 1  # eight times an H100's L2 cache


def as_graph(work: Work) -> Work:
    """Runs `work` once to warm up, and returns a function that replays it as a CUDA graph."""
    work()
    if not IS_REAL:
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def median_seconds(*rivals: Sequence[Work]) -> list[float]:
    """Returns each rival's median time for one of its calls. The rivals take turns."""
    graphs = [as_graph(in_sequence(calls)) for calls in rivals]
    wait, repeats = (torch.cuda.synchronize, 10) if IS_REAL else (lambda: None, 1)
    times = [[] for _ in rivals]
    for _ in range(repeats):
        for graph, calls, samples in zip(graphs, rivals, times, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                graph()
            wait()
            samples.append((time.perf_counter() - start) / repeats / len(calls))
    return [*map(statistics.median, times)]


def rotating(call: Callable[..., object], *stored: torch.Tensor) -> list[Work]:
    """Returns `call` bound to so many copies of `stored` that none stays in the L2 cache."""
    count = math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in stored))
    return [partial(call, *(each.clone() for each in stored)) for _ in range(count)]


def row(case: str, peer: str, ours: float, theirs: float, target: float | None) -> None:
    speed = theirs / ours
    times = f"{1e6 * ours:.1f}", peer, f"{1e6 * theirs:.1f}"
    goal = f"≥ {target:g}{' **missed**' * (speed < target)}" if target else ""
    print_row(case, *times, f"{speed:.2f}x", goal)


def torch_int4_calls(q: fb.Tensor, x: torch.Tensor) -> list[Work]:
    """Returns calls of torch's int4 kernel on the codes of `q`, with its scales in bfloat16."""
    codes, scales = q.codes().int() + 8, q.scale.T.bfloat16()
    per_group = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    if IS_REAL:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed, kernel = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 8)
        kernel = torch._weight_int4pack_mm_for_cpu
    return rotating(lambda packed, per_group: kernel(x, packed, 32, per_group), packed, per_group)


def compare_linear() -> None:
    w = torch.randn(SIZE, SIZE, device=DEVICE, dtype=torch.bfloat16) / 50
    few, many = ((1, 16), 4096) if IS_REAL else ((1, 2), 256)
    for format, compute, heights, target in (
        ("int4:g32", None, few, 2.5),
        ("int8:channel", None, few, 1.6),
        ("fp8:channel", None, few, 1.6),
        ("iq4:g32", None, few, None),
        ("tcq4", None, few, None),
        ("tcq3", None, few[:1], None),
        ("tcq5", None, few[:1], None),
        ("q4_k", None, few[:1], None),
        ("q6_k", None, few[:1], None),
        ("tcq4", "int8:g128", few[:1], None),
        ("int4:g32", None, [many], None),
        ("fp8:channel", "fp8:token", [many], 1.5),
        ("int8:channel", "int8:token", [many], None),
    ):
        q = fb.quantize(w, format)
        name = f"{format}, {compute} compute" if compute else format
        for height in heights:
            x = torch.randn(height, SIZE, device=DEVICE, dtype=torch.bfloat16)
            case = f"{name}, {height} rows"
            rivals = [rotating(partial(fb.linear, x, compute=compute), q)]
            if format == "int4:g32" and height in few:
                rivals.append(torch_int4_calls(q, x))
            expected = F.linear(x, q.dequantize())
            for calls in rivals:
                require_close(calls[0](), expected, 0.04 if compute else 0.01, case)
            ours, *int4_times, bf16 = median_seconds(*rivals, rotating(partial(F.linear, x), w))
            row(case, "bfloat16", ours, bf16, target)
            for theirs in int4_times:
                row(case, "torch's int4", ours, theirs, 1)


def compare_casts() -> None:
    x = torch.randn(SIZE, SIZE, device=DEVICE)
    for name in "bf16", "e4m3", "e5m2", "fp4", "int8":
        narrow = fb.cast(x, name)
        require_close(narrow[:2].float().cpu(), fb.cast(x[:2].cpu(), name).float(), 0, name)
        calls = partial(fb.cast, x, name), partial(fb.cast, narrow, "fp32"), x.clone
        to_narrow, from_narrow, copy = median_seconds(*([call] * 4 for call in calls))
        as_many_bytes = copy * (x.nbytes + narrow.nbytes) / (2 * x.nbytes)
        row(f"cast to {name}", "a copy of as many bytes", to_narrow, as_many_bytes, 0.8)
        row(f"cast from {name}", "a copy of as many bytes", from_narrow, as_many_bytes, 0.8)


def decode_step(model: transformers.PreTrainedModel) -> Work:
    """Returns a function that decodes one token at position 128, however often it is called."""
    cache = transformers.StaticCache(model.config, 256)
    ids = torch.ones(1, 1, device=DEVICE).long()
    position = torch.full_like(ids, 128)
    mask = torch.arange(256, device=DEVICE) <= 128

    def step() -> torch.Tensor:
        for layer in cache.layers:
            if layer.is_initialized:
                layer.cumulative_length.fill_(128)
        return model(ids, mask.view(1, 1, 1, -1), position, cache).logits

    return step


def compare_models(format: str, target: float | None) -> None:
    """Times a random model with Llama-8B's shapes, in this format and in bfloat16."""
    sizes = (128256, 4096, 14336, 32, 32, 8) if IS_REAL else (64, 64, 64, 1, 2, 1)
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    names += "num_attention_heads", "num_key_value_heads"
    config = transformers.LlamaConfig(**dict(zip(names, sizes, strict=True)))
    build = partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.bfloat16)
    with torch.device(DEVICE):
        packed, bf16 = build().eval(), build().eval()
    fb.quantize_model(packed, fb.Recipe(format, compute=None, activations="bf16"), "nearest")
    bf16.load_state_dict(packed.state_dict())  # This dequantizes, so both give the same logits.
    steps = decode_step(packed), decode_step(bf16)
    require_close(steps[0](), steps[1](), 0.2, f"the {format} model")
    times = median_seconds(*([step] for step in steps))
    row(f"the whole model in a graph, {format}, a token", "bfloat16", *times, target)
    compare_generation(packed, bf16, format, times[1], target)


def compare_generation(
    packed: transformers.PreTrainedModel,
    bf16: torch.nn.Module,
    format: str,
    in_graph: float,
    target: float | None,
) -> None:
    """Times the engine against transformers' `generate`, both as a user calls them.

    in_graph: the seconds that transformers takes for a token at best, in a CUDA graph.
    """
    assert graph_runner(packed), "the engine does not run this model"
    length, new = (512, 64) if IS_REAL else (4, 2)
    ids = torch.randint(3, packed.config.vocab_size, (1, length), device=DEVICE)

    def seconds(generate: Callable[..., torch.Tensor], count: int) -> float:
        def work() -> None:
            assert (
                len(generate(ids, max_new_tokens=count, min_new_tokens=count)[0].tolist()) > count
            )

        work()
        return statistics.median(timeit.repeat(work, number=1, repeat=3 if IS_REAL else 1))

    rivals = partial(fb.generate, packed, draft=None), partial(bf16.generate, do_sample=False)
    prompts = [seconds(generate, 1) for generate in rivals]
    tokens = [(seconds(x, 1 + new) - first) / new for x, first in zip(rivals, prompts, strict=True)]
    row(f"`fb.generate`, {format}, a prompt of {length}", "`generate`, bfloat16", *prompts, None)
    row(f"`fb.generate`, {format}, a token", "`generate`, bfloat16", *tokens, None)
    row(f"`fb.generate`, {format}, a token", "bfloat16 in a graph", tokens[0], in_graph, target)


def tensor_core_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `a @ b.T` as the GPU's tensor cores sum it."""
    if not IS_REAL:
        return a.float() @ b.float().T
    a, b, one = a.cuda(), b.cuda(), torch.ones((), device="cuda")
    if a.itemsize == 1:
        sums = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
        return sums.cpu()
    return torch.mm(a, b.T, out_dtype=torch.float32).cpu()


def compare_accumulator() -> None:
    """Prints how often the emulated H100 accumulator agrees with the GPU bit for bit."""
    print_header("Inputs", "Terms", "Sums that the `h100` model gives to the bit")
    for dtype in torch.float16, torch.bfloat16, torch.float8_e4m3fn:
        for terms in 32, 256:
            a, b = (torch.randn(128, terms).to(dtype) for _ in range(2))
            compute = fb.Format(dtype, "none")
            modelled = fb.linear(a.float(), b.float(), compute=compute, accumulate="h100")
            matches = modelled == tensor_core_product(a, b)
            print_row(compute.dtype, terms, f"{matches.double().mean():.2%}")


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    device = torch.cuda.get_device_name() if IS_REAL else "A rehearsal"
    print(f"{device}, torch {torch.__version__}\n")
    print_header("Case", "fewbits, µs", "Peer", "Peer, µs", "Speed", "Target")
    compare_linear()
    compare_casts()
    compare_models("int4:g32", 1.8)
    if IS_REAL:  # The interpreter would search for a whole model's trellis codes for too long.
        compare_models("tcq4", None)
    print()
    compare_accumulator()


if __name__ == "__main__":
    main()
