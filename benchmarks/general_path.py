"""Times decode for architectures that have no fused steps, beside another build of fewbits.

Each build runs in a process of its own, and they take turns. The weights are random.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial

import torch
import transformers

import fewbits as fb

STEPS = 32
_SIZES = {
    "vocab_size": 50304, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
MODELS = {
    "opt": {"ffn_dim": 3072},
    "stablelm": {"intermediate_size": 2048, "num_key_value_heads": 12},
    "olmoe": {"intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 8},
}
CASES = (8, None), (256, None), (1024, "int8:g32")  # the context, and the cache's format


def serve(kind: str) -> None:
    """Answers each line of input with the seconds of a decode step and some of the logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **MODELS[kind])
    original = transformers.AutoModelForCausalLM.from_config(config).eval()
    model, ids = (
        fb.quantize_model(original, "int4:g32", "nearest"),
        torch.randint(3, 50000, (1, 1024)),
    )
    logits = model(ids[:, :8]).logits[0, -1, :500].tolist()
    for line in sys.stdin:
        (context, format), times = CASES[int(line)], []
        clock = argparse.Namespace(
            put=lambda _, times=times: times.append(time.perf_counter()), end=list
        )
        cache = format and fb.KVCache(config, format)
        fb.generate(
            model,
            ids[:, :context],
            STEPS + 1,
            min_new_tokens=STEPS + 1,
            cache=cache,
            streamer=clock,
        )
        print(json.dumps([(times[-1] - times[-STEPS - 1]) / STEPS, logits]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "other", help="a folder with the other build, as `pip install --target` makes"
    )
    parser.add_argument("--models", nargs="+", default=[*MODELS], choices=MODELS)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.serve:
        return serve(arguments.serve)

    # The other build may lack what this module imports.
    from timing import (
        against,
        describe_machine,
        median_phase_times,
        print_header,
        print_row,
        require_close,
    )

    describe_machine()
    print_header("Model", "Context", "Cache", "Tokens/s", "The other build", "Speed", "Target")
    for kind in arguments.models:
        command, logits = [sys.executable, __file__, arguments.other, "--serve", kind], {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            subprocess.Popen(command, **pipes) as ours,
            subprocess.Popen(
                command, env=os.environ | {"PYTHONPATH": arguments.other}, **pipes
            ) as other,
        ):

            def ask(process: subprocess.Popen, case: int, logits: dict = logits) -> list[float]:
                print(case, file=process.stdin, flush=True)
                seconds, logits[process] = json.loads(process.stdout.readline())
                time.sleep(0.2)  # Its threads spin for a while.
                return [seconds]

            for process in ours, other:
                ask(process, 0)
            require_close(*map(torch.tensor, logits.values()), 0.05, kind)
            for case, (context, format) in enumerate(CASES):
                rivals = {"ours": partial(ask, ours, case), "other": partial(ask, other, case)}
                (new,), (old,) = median_phase_times(rivals, arguments.turns).values()
                rates = f"{1 / new:.1f}", f"{1 / old:.1f}", f"{old / new:.2f}x"
                print_row(
                    kind, context, f"`{format}`" if format else "", *rates, against(old / new, 1.5)
                )
    return None


if __name__ == "__main__":
    main()
