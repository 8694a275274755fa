"""An estimate of the time that llama.cpp takes over a tensor, on a CPU."""

import math
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from fewbits.gguf.file.outline import Outline


class Times(NamedTuple):
    """The time for a token, in units of that for one weight in Q4_K."""

    prefill: float
    decode: float


# benchmarks/gguf_types.py measured these with AVX2, on AMD Zen 3. They do not follow the sizes,
# because llama.cpp has tuned some types' kernels more than others.
TIMES = {
    Type.Q2_K: Times(0.94, 0.79), Type.Q3_K: Times(0.97, 1.05), Type.IQ4_XS: Times(0.98, 1.13),
    Type.Q4_K: Times(1.00, 1.00), Type.Q5_K: Times(0.90, 1.34), Type.Q6_K: Times(0.97, 1.38),
    Type.IQ4_NL: Times(1.08, 0.94), Type.Q4_0: Times(1.08, 0.97), Type.Q4_1: Times(1.99, 1.30),
    Type.Q5_0: Times(1.69, 1.50), Type.Q5_1: Times(2.54, 1.56), Type.Q8_0: Times(1.31, 1.62),
    Type.BF16: Times(1.52, 2.49), Type.F16: Times(1.36, 2.54),
}  # fmt: skip
# llama.cpp prefills K-quants fastest with repacking off, a setting of the whole file. These types
# are fast only with it on: SmolLM2-1.7B in Q4_0 took 2.9 times as long as in Q4_K_M, on AMD Zen 5.
BESIDE_K_QUANTS = TIMES | {
    kind: TIMES[kind]._replace(prefill=2.9) for kind in (Type.IQ4_NL, Type.Q4_0)
}


def multiplied_weights(outline: Outline) -> dict[str, Times]:
    """Returns how many of each tensor's weights a token is multiplied by, in each phase."""
    architecture = outline.values["general.architecture"]
    used, experts = (
        outline.values.get(f"{architecture}.expert_{key}") for key in ("used_count", "count")
    )
    names = {tensor.name for tensor in outline.tensors}
    head = "output.weight" if "output.weight" in names else "token_embd.weight"
    counts = {}
    for name, shape, *_ in outline.tensors:
        count = math.prod(shape) * (used / experts if used and experts and "_exps" in name else 1)
        if name == head:  # Prefill needs the logits of its last token alone.
            counts[name] = Times(0, count)
        else:
            counts[name] = Times(0, 0) if "token_embd" in name else Times(count, count)
    return counts
