"""Tells each tensor's role, types and scaling, for any checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fewbits.checkpoints import headers, integrity, sources
from fewbits.checkpoints.hub import HubModel
from fewbits.contents.listing import Listed, Listing
from fewbits.errors import InputError

ROLES = (
    "weights", "embeddings", "norms and biases", "activation scales", "KV cache scales",
    "gradients", "optimizer state", "indices", "masks", "other",
)  # fmt: skip
_BY_NAME = {
    "optimizer state": r"exp_avg|momentum_buffer",
    "gradients": r"\.grad$",
    "KV cache scales": r"\.(k|v|kv)_(scale|zero_point)$",
    "activation scales": r"\.(input|output|activation)_(global_)?(scale|zero_point)$",
    "other": r"rope_freqs|inv_freq",
}
_EMBEDDING = re.compile(r"embed|embd|(^|\.)(wte|wpe|shared)\.")
_MASK = re.compile(r"(^|[._])masks?($|\.)|attn\.(masked_)?bias$")
LAYER = re.compile(r"(?:.*?\.)?(?:layers|blk)\.(\d+)\.")
# A prediction head is a module of such a name, or a whole layer that has one of these parts.
_HEAD = re.compile(r"(?:.*?\.)?(?:mtp|nextn)(?:_\w+)?\.")
_HEAD_PART = re.compile(r"(nextn|eh_proj|enorm|hnorm|shared_head)\.")


@dataclass
class Group:
    """Counts the tensors of one role that are stored and multiplied alike."""

    role: str
    like: Listed
    tensors: int = 0
    elements: int = 0
    bytes: int = 0


def listing_of(source: str) -> Listing:
    """Lists the tensors of a file, a folder or a hub model, without reading their values."""
    path = Path(source := sources.located(source))
    if file := sources.gguf_file(source):
        return file.listing
    if isinstance(source, HubModel) and not source.is_offline:
        sources.check_source(source)
        return headers.list_hub(source, sources.quantization_of(source))
    if path.is_file():
        if path.suffix.lower() in sources.PICKLES:
            raise InputError(f"{source} is a pickle, which fewbits never opens")
        return headers.list_files([path], sources.quantization_of(path.parent))
    if not path.is_dir():
        sources.check_source(source)
    return headers.list_files(sources.weight_files(source), sources.quantization_of(source))


def require_intact(source: str) -> None:
    """Raises if a file or a folder that fewbits saved is damaged. It reads all of the weights."""
    path = Path(sources.located(source))
    if file := sources.gguf_file(path):
        file.verify()
    elif path.exists():
        integrity.check_folder(path)
        with integrity.checking(sources.weight_files(path) if path.is_dir() else [path]):
            pass


def head_prefixes(names: Iterable[str]) -> list[str]:
    """Returns the starts of the names that belong to heads for multi-token prediction."""
    prefixes = set()
    for name in names:
        layer, head = LAYER.match(name), _HEAD.match(name)
        is_within_head = layer and head and head.end() < layer.end()
        if layer and _HEAD_PART.match(name, layer.end()) and not is_within_head:
            prefixes.add(layer[0])
        elif head:
            prefixes.add(head[0])
    return sorted(prefixes)


def role_of(tensor: Listed) -> str:
    """Infers a tensor's role from its dtype, shape and name, since no file records it."""
    name, is_plain = tensor.name.lower(), not tensor.parts
    is_gpt2_bias = name.endswith("_attn.bias")
    if tensor.storage == "bool" or (is_plain and _MASK.search(name) and not is_gpt2_bias):
        return "masks"
    for role, pattern in _BY_NAME.items():
        if re.search(pattern, name):
            return role
    if is_plain and "int" in tensor.storage:
        is_index = tensor.storage[-2:] in ("32", "64") or re.search("ids|idx|ind(ex|ices)", name)
        return "indices" if is_index else "other"
    if is_plain and sum(size > 1 for size in tensor.shape) < 2:
        return "norms and biases"
    return "embeddings" if len(tensor.shape) == 2 and _EMBEDDING.search(name) else "weights"


def by_role(listing: Listing) -> list[Group]:
    """Groups alike tensors, sorted by role and then by size."""
    groups: dict[object, Group] = {}
    for tensor in listing.tensors:
        role, types = role_of(tensor), (tensor.storage, tensor.compute, tensor.accumulate)
        facts = role, *types, tensor.granularity, tensor.parts
        group = groups.setdefault(facts, Group(role, tensor))
        group.tensors += 1
        group.elements += tensor.elements
        group.bytes += tensor.bytes
    return sorted(groups.values(), key=lambda group: (ROLES.index(group.role), -group.bytes))
