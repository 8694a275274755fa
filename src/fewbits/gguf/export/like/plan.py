"""Decides what each tensor of the file becomes, or refuses a file of another model."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type

from fewbits.contents.listing import Listed
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.gguf.export.like.matching import Matcher, Unmatched
from fewbits.gguf.export.like.pieces import Candidates, Piece, Run, layer_of, rebuild, stack_of
from fewbits.gguf.file import blocks
from fewbits.gguf.file.file_types import is_quantized_by_llama_cpp
from fewbits.gguf.file.outline import OutlinedTensor
from fewbits.gguf.file.reader import GgufFile
from fewbits.models.export.target import Kept

_VOCABULARY = "token_embd.weight", "output.weight"
ABSENT = "the file of --like has no tensor for it"
UNPACKED = "fewbits does not pack this kind of layer for GGUF"


@dataclass
class Plan:
    runs: dict[str, list[Run]] = field(default_factory=dict)  # by GGUF's names
    kept: list[Kept] = field(default_factory=list)
    float_types: dict[str, Type] = field(default_factory=dict)  # of tensors that are never packed
    obstacles: dict[str, str] = field(default_factory=dict)  # why a parameter stays a float
    families: dict[str, str] = field(default_factory=dict)  # one name for all that share a tensor
    # The order in which the file has a parameter's columns, or None if it transposes its rows.
    rearranged: dict[str, torch.Tensor | None] = field(default_factory=dict)

    def parameters(self, tensor: str) -> list[str]:
        runs = self.runs.get(tensor, ())
        return [*dict.fromkeys(piece.name for run in runs for piece in run.pieces)]


def check_shapes(skeleton: Any, file: GgufFile) -> None:
    """Raises if the shapes alone show that the file is of another model."""
    candidates = Candidates(skeleton, file)
    sizes = {
        layer: {size for name in names for size in candidates.refs[name].parameter.shape}
        for layer, names in candidates.layers.items()
    }
    tensors = file.listing.tensors
    strays = [t for t in tensors if sizes.get(layer_of(t.name), set()).isdisjoint(t.shape[-2:])]
    if not tensors:
        raise InputError(f"{file.path} holds no tensors; give a GGUF file with the model's weights")
    if _is_most(strays, file):
        worst = max(strays, key=lambda tensor: tensor.elements)
        raise _another(file, f"no parameter fits its {worst.name}, of shape {list(worst.shape)}")


def make_plan(original: FloatModel, file: GgufFile, run_context: RunContext) -> Plan:
    matcher, plan = Matcher(original, file), Plan()
    unmatched: dict[Listed, Unmatched] = {}
    # A streamed model reads each layer once, and a bias is matched after its weight.
    tensors = sorted(file.listing.tensors, key=lambda t: (_layer(t), t.name.endswith("bias")))
    for tensor in run_context.track(tensors, "Matching"):
        if not isinstance(found := matcher.match(tensor), Unmatched):
            plan.runs[tensor.name] = found
            continue
        if found.differs:
            name = file.kinds[tensor.name].name
            raise _another(file, f"its {tensor.name} {found.reason}, more than {name} can lose")
        unmatched[tensor] = found
        if _is_most([*unmatched], file):
            worst = max(unmatched, key=lambda tensor: tensor.elements)
            cause = f"most of it matches nothing, such as {worst.name}: {unmatched[worst].reason}"
            raise _another(file, cause)
    _require_same_layers(plan, file, matcher.candidates)
    for tensor, found in unmatched.items():
        kind = file.kinds[tensor.name]
        is_lossy = kind not in blocks.PLAIN
        plan.kept.append(Kept(tensor.name, kind.name, tensor.bytes, is_lossy, found.reason))
        plan.obstacles |= dict.fromkeys(found.related, f"{tensor.name} is kept from the file")
    _find_unwritten(plan, file, matcher.candidates, [*unmatched])
    _find_floats(plan, file, matcher, tensors)
    original.load_block(None)
    return plan


def _layer(tensor: Listed) -> int:
    return -1 if (layer := layer_of(tensor.name)) is None else layer


def _is_most(tensors: list[Listed], file: GgufFile) -> bool:
    total = sum(tensor.elements for tensor in file.listing.tensors)
    return 2 * sum(tensor.elements for tensor in tensors) > total


def _another(file: GgufFile, cause: str) -> InputError:
    return InputError(
        f"{file.path} is not a GGUF of this model: {cause}. Give --like a file that was made from "
        "these very weights, as llama.cpp's convert_hf_to_gguf.py makes one"
    )


def _require_same_layers(plan: Plan, file: GgufFile, candidates: Candidates) -> None:
    """Raises if the file or the model has a whole layer that the other lacks."""
    matrices = [t.name for t in file.listing.tensors if len(t.shape) > 1]
    theirs = {layer_of(name) for name in matrices if name.startswith("blk.")}
    theirs -= {layer_of(name) for name in matrices if name in plan.runs}
    # transformers leaves out the layers that predict further tokens.
    theirs -= {layer_of(name) for name in matrices if ".nextn." in name}
    if extra := sorted(layer for layer in theirs if layer is not None):
        raise _another(file, f"nothing in the model matches its layer {extra[0]}")
    written = {
        (stack_of(name), layer_of(name)) for each in matrices for name in plan.parameters(each)
    }
    stacks = {stack for stack, layer in written if layer is not None}
    for name, ref in candidates.refs.items():
        place = stack_of(name), layer_of(name)
        is_needed = ref.role and name not in candidates.carried
        if is_needed and place[0] in stacks and place[1] is not None and place not in written:
            raise _another(file, f"it lacks the layer of {name}")


def _find_unwritten(
    plan: Plan, file: GgufFile, candidates: Candidates, unmatched: list[Listed]
) -> None:
    """Keeps in floats the parameters that the file will not hold whole, since it loses nothing."""
    orders: dict[tuple[str, bool], dict[Piece, torch.Tensor]] = defaultdict(dict)
    whole = set()
    for tensor, runs in plan.runs.items():
        for run in runs:
            sizes = [candidates.shape(piece, run.view)[0] for piece in run.pieces]
            is_used = torch.zeros(sum(sizes) + 1, dtype=torch.bool)  # The last takes the -1s.
            is_used[run.order] = True
            for piece, rows in zip(run.pieces, is_used[:-1].split(sizes), strict=True):
                seen = orders[piece.name, run.view == "columns"]
                seen[piece] = rows | seen.get(piece, rows)
                # Converters drop the rows of tokens and positions that never occur.
                is_table = tensor in _VOCABULARY or candidates.refs[piece.name].role == "embeddings"
                if run.view == "elements" or (is_table and run.view == "rows"):
                    whole.add(piece.name)
    for (name, _), seen in orders.items():
        ref = candidates.refs[name]
        count = len(ref.parameter) if ref.kind == "experts" else 1
        if len(seen) == count and all(rows.all() for rows in seen.values()):
            whole.add(name)
    partly = {name for name, _ in orders} - whole
    incomplete = {layer_of(tensor.name) for tensor in unmatched if len(tensor.shape) > 1}
    for name, ref in candidates.refs.items():
        if name in partly - candidates.carried and layer_of(name) not in incomplete:
            raise _another(file, f"it holds only a part of {name}")
        if ref.role and name not in whole:
            reason = "a part of it is kept from the file of --like" if name in partly else ABSENT
            plan.obstacles.setdefault(name, reason)


def _keeps_blocks(run: Run, tensor: Listed, candidates: Candidates) -> bool:
    """Tells whether a tensor is one matrix with its columns reordered, or squares of it turned."""
    piece, *others = run.pieces
    ref = candidates.refs[piece.name]
    if others or ref.kind != "matrix" or not ref.role or tensor.shape[-1] % 32:
        return False
    rows, cols = candidates.shape(piece, run.view)
    if run.view == "columns":
        is_whole = len(tensor.shape) == 2 and run.order.sort().values.equal(torch.arange(rows))
        return is_whole and piece.name not in candidates.carried
    if run.view != "transposed" or cols % 32:
        return False
    squares = run.order.reshape(-1, 32) // 32
    return bool((squares == squares[:, :1]).all() and squares.min() >= 0)


def _find_floats(plan: Plan, file: GgufFile, matcher: Matcher, tensors: list[Listed]) -> None:
    """Finds the tensors that cannot hold blocks, and the parameters that share a tensor."""
    refs, architecture = matcher.candidates.refs, file.architecture
    # In a file that is all F32, that type says nothing of what llama.cpp needs.
    is_narrowed = any(file.kinds[name] != Type.F32 for name in plan.runs)
    needed, members = set(), dict[str, list[str]]()
    for tensor in (each for each in tensors if each.name in plan.runs):
        names, kind = plan.parameters(tensor.name), file.kinds[tensor.name]
        outlined = OutlinedTensor(tensor.name, tensor.shape, kind, None)
        is_wide = kind == Type.F32 and is_narrowed and tensor.name not in _VOCABULARY
        reason = None
        if kind in blocks.PLAIN and (
            is_wide or not is_quantized_by_llama_cpp(outlined, architecture)
        ):
            needed.add(tensor.name)
            reason = "llama.cpp keeps it in floats"
        elif any(run.view != "rows" for run in plan.runs[tensor.name]):
            run, *others = plan.runs[tensor.name]
            if others or not _keeps_blocks(run, tensor, matcher.candidates):
                reason = "the file's rows are not its rows, so its blocks would not fit"
            else:
                plan.rearranged[names[0]] = run.order if run.view == "columns" else None
        elif any(refs[name].kind == "convolution" or not refs[name].role for name in names):
            reason = UNPACKED
        if reason:
            plan.obstacles |= {name: reason for name in names if name not in plan.obstacles}
        family = [*dict.fromkeys(each for name in names for each in members.get(name, [name]))]
        members |= dict.fromkeys(family, family)
    for name, family in members.items():
        plan.families[name] = family[0]
        if blocked := next((each for each in family if each in plan.obstacles), None):
            plan.obstacles.setdefault(name, plan.obstacles[blocked])
    for tensor in tensors:
        if tensor.name in needed:
            plan.float_types[tensor.name] = file.kinds[tensor.name]
        elif tensor.name in plan.runs and plan.parameters(tensor.name)[0] in plan.obstacles:
            matcher.turn_to(layer_of(tensor.name))
            values = rebuild(plan.runs[tensor.name], tensor.shape, matcher.read)
            plan.float_types[tensor.name] = blocks.write_floats(values.numpy())[0]
