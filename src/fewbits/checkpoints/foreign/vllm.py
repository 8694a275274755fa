"""What vLLM 0.35 asks of a compressed-tensors model. `make peers` checks it against vLLM's code.

Matching: a layer takes the scheme whose targets hold its name, or else a part of its class's name.
    The head is a `ParallelLMHead`, which "Linear" does not match. Some layers, such as most
    routers, are built without a scheme, whatever the config says. A vision-language model renames
    the targets as it renames the tensors, so the names in the file serve for both.
Fusing: layers that take the same input are joined into one matrix, which has one scheme. For NVFP4
    it also has one global scale: vLLM keeps the largest, and does not rescale the other layers.
Schemes: only the formats that `has_kernel` accepts will load. The config's float32 runs as
    bfloat16 on a GPU.
Experts: each expert's projections are stored as layers of their own. All those of one block take
    the scheme of its first expert. They have fewer schemes than other layers: see `experts_need`.
"""

from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format, as_format

# Each tuple names sibling modules that some model in vLLM fuses into one matrix.
FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj", "g_a_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
)
ROUTERS = "gate", "router", "shared_expert_gate", "wg"
# Some model in vLLM builds these modules, or layers within them, without a scheme.
UNQUANTIZED = (
    *("indexer", "pooler"),
    *("block_inject_weight", "input_mix_weight_down", "input_mix_weight_up"),
)
# For each of transformers' stacks of experts, the ways that files name one expert's share of it.
PROJECTIONS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
# transformers stores these language models' experts as whole stacks. vLLM reads packed ones only
# one by one, under the first names above.
STORED_AS_STACKS = (
    *("granitemoe", "granitemoe_swa", "granitemoeshared", "granitemoehybrid"),
    *("gemma4_text", "qwen3_vl_moe_text"),
)
# In these models, vLLM looks up a module's scheme under another name than the file's.
RENAMED = {"granitemoehybrid": (".mamba.", ".mixer.")}
NVFP4 = as_format("nvfp4")
BLOCK = 128  # the height and the width of an FP8 block
_INTEGER_GROUPS = 128, 64, 32
_MARLIN_TILE = 128
_MICROSCALED = "mxfp4", "mxfp8"
_FIRST_MEMBER = {member: members[0] for members in FUSED for member in members}


def fused_family(module: str) -> str:
    """Returns one name for all the modules that vLLM fuses with this one."""
    parent, dot, last = module.rpartition(".")
    return parent + dot + _FIRST_MEMBER.get(last, last)


def is_in_router(module: str) -> bool:
    *parents, last = module.split(".")
    return last in ROUTERS or "router" in parents


def has_kernel(format: Format) -> bool:
    """Tells whether vLLM runs a format, given that compressed-tensors can store it."""
    rows, group = format.block
    if isinstance(format.dtype, IntDType):
        return group is None or group in _INTEGER_GROUPS
    is_block = (rows, group) == (BLOCK, BLOCK)
    return group is None or is_block or str(format) in (*_MICROSCALED, "nvfp4")


def experts_need(format: Format, rounds_inputs: bool, hidden: int, inner: int) -> str | None:
    """Returns what vLLM needs in order to run experts of these widths, if this format falls short.

    `rounds_inputs` says whether the scheme quantizes their inputs.
    """
    rows, group = format.block
    if not has_kernel(format):
        return f"another format, such as int{4 if format.dtype.bits <= 4 else 8}:g32"
    if format.dtype == dtypes.float8_e4m3fn and str(format) not in _MICROSCALED:
        if not rounds_inputs:
            return f"their inputs in FP8 too, as with --compute {input_format(format)}"
        if rows == BLOCK and inner % BLOCK:
            return f"an inner width that divides by {BLOCK}, or else fp8:channel"
    # Of the kernels for integer weights with float inputs, only Marlin takes one scale for a row.
    if isinstance(format.dtype, IntDType) and group is None and not rounds_inputs:
        is_marlins = format.dtype.bits == 4 or (format.dtype.bits == 8 and not format.asymmetric)
        if not is_marlins or hidden % _MARLIN_TILE:
            return f"scales in groups, as in int{format.dtype.bits}:g32"
    return None


def nearest(format: Format, cols: int) -> Format:
    """Returns the closest format that vLLM runs, for a matrix with `cols` inputs."""
    if format.dtype.is_floating_point and format.dtype.bits == 8:
        return as_format("fp8:channel")
    largest = max(format.block[1] or cols, _INTEGER_GROUPS[-1])
    groups = (f"g{size}" for size in _INTEGER_GROUPS if size <= largest and cols % size == 0)
    granularity = next(groups, "channel") if format.block[1] else "channel"
    return Format(f"int{4 if format.dtype.bits <= 4 else 8}", granularity)


def input_format(format: Format) -> Format | None:
    """Returns the only format in which vLLM can quantize the inputs of such weights, or None."""
    rows, group = format.block
    if format.dtype not in (dtypes.int8, dtypes.float8_e4m3fn) or format.asymmetric:
        return None
    if group is None:
        return Format(format.dtype, "token")
    is_block = format.dtype.is_floating_point and rows != 1
    return Format(format.dtype, f"g{group}", scale_dtype="float32") if is_block else None


def quantizes_inputs_unasked(format: Format) -> bool:
    """Tells whether vLLM quantizes the inputs anyway on GPUs that multiply in the format itself."""
    return str(format) in _MICROSCALED
