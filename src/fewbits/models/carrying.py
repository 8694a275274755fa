"""Finding and reading the tensors of a checkpoint that its class does not use.

modules/carried.py holds them from then on.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits.checkpoints import headers, sources
from fewbits.checkpoints.assembly import assemble, fields_of
from fewbits.checkpoints.inspection import LAYER, head_prefixes, role_of
from fewbits.checkpoints.native import open_checkpoint
from fewbits.checkpoints.sources import Source
from fewbits.compat.transformers_loading import ignored_stored_keys, is_pretrained
from fewbits.contents.listing import Listed, Listing, require_enough
from fewbits.errors import InputError
from fewbits.evaluation.report import abridged
from fewbits.models.placing import placed
from fewbits.modules.carried import carried_of, set_carried
from fewbits.modules.meta_model import skeleton

Read = Callable[[str], torch.Tensor]  # reads a stored tensor that is plain, or that fewbits packed
# Older checkpoints store these buffers, which a model computes for itself.
_COMPUTED = re.compile(
    r"(^|\.)(\w*inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias|(cos|sin)_cached"
    r"|relative_position_index|num_batches_tracked|\w*g_idx)$"
)
# An embedder loads without the head of the language model that it was made from.
_LANGUAGE_HEAD = r"^(lm_head|cls|vocab_(transform|layer_norm|projector))\."
_OUTDATED = "activation scales", "KV cache scales"  # They suit only the checkpoint's own formats.
_HEAD_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"


class Unused(NamedTuple):
    """The stored tensors that a model has no place for, apart from stale buffers."""

    heads: list[Listed]  # prediction heads
    expected: list[Listed]  # others that the class knows of and ignores
    strange: list[Listed]  # parts of no module that the class has
    surplus: list[Listed]  # more layers or biases than the config says
    repeated: list[Listed]  # second spellings of tensors that are used

    @property
    def carried(self) -> list[Listed]:
        return [*self.heads, *self.expected, *self.strange, *self.surplus]


def find_unused(listing: Listing, model: Any) -> Unused:
    """Sorts the tensors that a skeleton leaves out."""
    used = placed(model, [tensor.name for tensor in listing.tensors])
    left = [
        tensor
        for tensor in listing.tensors
        if not (tensor.name in used or _COMPUTED.search(tensor.name))
        and role_of(tensor) not in _OUTDATED
    ]
    unused, names = Unused([], [], [], [], []), [tensor.name for tensor in left]
    if not left:
        return unused
    heads, count = tuple(head_prefixes(names)), _head_layers(model.config)
    first = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    known = re.compile("|".join([_LANGUAGE_HEAD, *ignored_stored_keys(model)]))
    repeated, modules = placed(model, names), {*map(_kind_of_module, used)}
    for tensor in left:
        layer = LAYER.match(tensor.name)
        if tensor.name in repeated:
            unused.repeated.append(tensor)
        elif tensor.name.startswith(heads) or (layer and 0 <= int(layer[1]) - first < count):
            unused.heads.append(tensor)
        elif known.search(tensor.name):
            unused.expected.append(tensor)
        elif "." in tensor.name and _kind_of_module(tensor.name) in modules:
            unused.surplus.append(tensor)
        else:
            unused.strange.append(tensor)
    return unused


def _head_layers(config: Any) -> int:
    """Returns the number of layers that a config declares for its prediction head."""
    counts = (getattr(config.get_text_config(), key, None) for key in _HEAD_LAYERS)
    return next((count for count in counts if type(count) is int), 0)


def _kind_of_module(name: str) -> str:
    return re.sub(r"\d+", "", name.rpartition(".")[0])


def check_listing(listing: Listing, config: Any, source: Source) -> list[Listed]:
    """Returns the tensors to carry. Raises or warns if the files do not seem to be the config's."""
    require_enough(model := skeleton(config), listing, source)
    unused, owner = find_unused(listing, model), type(model).__name__
    for tensor in (*unused.surplus, *unused.repeated):
        if tensor.read:
            raise InputError(f"{owner} has no place for {tensor.name}")
    # Whoever quantized a model with fewbits has been told of its strange tensors.
    strange = [] if listing.kind == "fewbits" else unused.strange
    if names := [tensor.name for tensor in (*unused.surplus, *unused.repeated, *strange)]:
        warnings.warn(
            f"{owner} does not use these tensors of {source}: {_abridged(names)}", stacklevel=2
        )
    return unused.carried


def _abridged(names: list[str]) -> str:
    """Lists the first few names, preferring different modules to one module in many layers."""
    firsts = {re.sub(r"\d+", "", name): name for name in reversed(names)}
    return abridged([*dict.fromkeys([*sorted(firsts.values(), key=names.index), *names])])


def carry(model: Any, tensors: Iterable[Listed], read: Read) -> None:
    """Reads those of the tensors that the model does not carry yet, and changes no value."""
    carried = dict(carried_of(model))
    for tensor in (each for each in tensors if each.name not in carried):
        if tensor.read is None:
            carried[tensor.name] = read(tensor.name)
            continue
        try:
            fields = fields_of(tensor, read)
            has_shape = tensor.shape[-1:] == fields.shape[-1:]
            carried[tensor.name] = assemble(fields, tensor.shape if has_shape else None)
        except InputError as error:
            raise InputError(f"{tensor.name}: {error}") from None
    set_carried(model, carried)


def recover(model: Any, paths: Sequence[Path]) -> None:
    """Gives a model that transformers loaded the tensors which it left behind in these files.

    What the user left out, by loading another class or fewer layers, stays out.
    """
    listing = headers.list_files(paths, sources.quantization_of(paths[0].parent))
    used = placed(model, [tensor.name for tensor in listing.tensors])
    if len(used) == len(listing.tensors):
        set_carried(model, {})
        return
    unused = find_unused(listing, skeleton(model.config))
    # A config names no class if it is only the text part of the checkpoint's.
    others = [*unused.expected, *unused.strange] if model.config.architectures else []
    wanted = (each for each in (*unused.heads, *others) if each.name not in used)
    with open_checkpoint(paths) as checkpoint:
        carry(model, wanted if used else [], checkpoint.read)


def recover_from_origin(model: Any) -> None:
    """Calls `recover` with the files that the model came from, and downloads nothing."""
    if not is_pretrained(model):
        return
    try:
        if (folder := sources.local_folder(sources.origin_of(model))) is None:
            raise FileNotFoundError("its files are not in a folder or in the hub's usual cache")
        recover(model, sources.weight_files(folder))
    except (OSError, InputError) as error:
        if _head_layers(model.config):
            warnings.warn(
                f"the prediction head of {model.name_or_path} is left out: {error}; "
                "to keep it, load the model with load_model",
                stacklevel=4,
            )
