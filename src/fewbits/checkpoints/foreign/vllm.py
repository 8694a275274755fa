"""What vLLM 0.35 asks of a compressed-tensors model. `make peers` checks it against vLLM's code.

Matching: a layer takes the scheme whose targets hold its name, or else a part of its class's name.
    The head is a `ParallelLMHead`, which "Linear" does not match. A router is built without a
    scheme, whatever the config says.
Fusing: layers that take the same input are joined into one matrix, which has one scheme. For NVFP4
    it also has one global scale: vLLM keeps the largest, and does not rescale the other layers.
Schemes: only the formats that `has_kernel` accepts will load. The config's float32 runs as
    bfloat16 on a GPU.
"""

from fewbits.checkpoints.listing import grouped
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
NVFP4 = as_format("nvfp4")
BLOCK = 128  # the height and the width of an FP8 block
_INTEGER_GROUPS = 128, 64, 32
_MICROSCALED = "mxfp4", "mxfp8"
_FIRST_MEMBER = {member: members[0] for members in FUSED for member in members}


def fused_family(module: str) -> str:
    """Returns one name for all the modules that vLLM fuses with this one."""
    parent, dot, last = module.rpartition(".")
    return parent + dot + _FIRST_MEMBER.get(last, last)


def has_kernel(format: Format) -> bool:
    """Tells whether vLLM runs a format, given that compressed-tensors can store it."""
    rows, group = format.block
    if isinstance(format.dtype, IntDType):
        return group is None or group in _INTEGER_GROUPS
    return (
        group is None or (rows, group) == (BLOCK, BLOCK) or str(format) in (*_MICROSCALED, "nvfp4")
    )


def nearest(format: Format, cols: int) -> Format:
    """Returns the closest format that vLLM runs, for a matrix with `cols` inputs."""
    if format.dtype.is_floating_point and format.dtype.bits == 8:
        return as_format("fp8:channel")
    largest = max(format.block[1] or cols, _INTEGER_GROUPS[-1])
    groups = (size for size in _INTEGER_GROUPS if size <= largest and cols % size == 0)
    group = next(groups, cols) if format.block[1] else cols
    return Format(f"int{4 if format.dtype.bits <= 4 else 8}", grouped(group, cols))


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
