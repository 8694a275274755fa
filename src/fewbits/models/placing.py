"""Placing stored tensors in a skeleton, for the weights that `from_pretrained` cannot read itself.

Streaming reads most weights later, and a foreign checkpoint has packed ones. Renaming, fusing,
tying and computing buffers are all left to transformers' own code, so that the models agree.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import logging

from fewbits.checkpoints.companions import folder_with
from fewbits.checkpoints.embedding import is_embedder
from fewbits.checkpoints.foreign import vllm
from fewbits.checkpoints.headers import reading
from fewbits.checkpoints.sources import Source, gguf_file, is_gguf
from fewbits.compat import transformers_converters as transforms
from fewbits.compat.transformers_loading import (
    finalize_loading,
    legacy_generation_config,
    mark_initialized,
)
from fewbits.contents.listing import wrong_shape
from fewbits.errors import InputError
from fewbits.gguf.file import sampling
from fewbits.modules.meta_model import untied_skeleton


class Destination(NamedTuple):
    """The place of a stored tensor in the model."""

    names: tuple[str, ...]  # several, if the tensor is split
    converter: Any  # the converter that joins or splits it, or None
    pattern: str | None  # the converter's source pattern that matched


def destinations(model: Any, conversions: list[Any], keys: Iterable[str]) -> dict[str, Destination]:
    """Finds where each stored tensor goes, and leaves out those that the model does not use."""
    renamings, converters = (
        [each for each in conversions if isinstance(each, kind)]
        for kind in (transforms.WeightRenaming, transforms.WeightConverter)
    )
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    found, filled = {}, set()
    for key in sorted(keys, key=transforms.dot_natural_key):
        name, pattern = transforms.rename_source_key(key, renamings, converters, prefix, state)  # type: ignore[arg-type]
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is not None:
            targets = by_pattern[pattern].target_patterns
            names = tuple(name.replace(targets[0], target) for target in targets)
            found[key] = Destination(names, by_pattern[pattern], pattern)
        elif name in state and name not in filled:  # Of two spellings, the first wins.
            found[key] = Destination((name,), None, None)
            filled.add(name)
    return found


def _conversions(model: Any, keys: Collection[str]) -> list[Any]:
    """Returns transformers' conversions, and ours for stacks that are stored expert by expert."""
    conversions: list[Any] = transforms.get_model_conversion_mapping(model)
    kind = model.config.get_text_config().model_type
    if kind not in vllm.STORED_AS_STACKS or not any(".experts.0." in key for key in keys):
        return conversions
    for stack in "gate_up_proj", "down_proj":
        sources = [f"experts.*.{name}.weight" for name in vllm.PROJECTIONS[stack][0]]
        steps = [transforms.MergeModulelist(dim=0), transforms.Concatenate(dim=1)][: len(sources)]
        conversions = [*conversions, transforms.WeightConverter(sources, f"experts.{stack}", steps)]
    return conversions


def placed(model: Any, keys: Collection[str]) -> set[str]:
    """Returns the stored names that the model has a place for."""
    return {*destinations(model, _conversions(model, keys), keys)}


class Placer:
    """Fills a skeleton from stored tensors. Its `model` can run once `finish` has been called."""

    def __init__(self, source: Source, config: Any, keys: Iterable[str], device: torch.device):
        self._source = source
        self.model = untied_skeleton(config)
        self.model.config.name_or_path = self.model.name_or_path = str(source)
        # A GGUF's tensors are listed as the model holds them, and not as its checkpoints do.
        keys = [*keys]
        conversions = [] if is_gguf(source) else _conversions(self.model, keys)
        self.destinations = destinations(self.model, conversions, keys)
        self._settings = transforms.LoadStateDictConfig(
            str(source), device_map={"": device}, dtype=torch.float32, weight_mapping=conversions
        )

    def place(self, stored: Mapping[str, torch.Tensor]) -> Any:
        """Puts these tensors in their places, in float32, and returns transformers' report."""
        with _no_progress_bars():
            report, _ = transforms.convert_and_load_state_dict_in_model(
                self.model, dict(stored), self._settings
            )
        for mismatch in sorted(report.mismatched_keys):
            raise wrong_shape(*mismatch)
        for name in report.conversion_errors:
            raise InputError(f"the tensors that make up {name} are missing or of the wrong shapes")
        return report

    def finish(self, stored: Mapping[str, torch.Tensor], supplied: Collection[str]) -> Any:
        """Places `stored`, which is all but the parameters that the caller has `supplied`."""
        model, report = self.model, self.place(stored)
        for name in supplied:
            mark_initialized(model.get_parameter(name))
            report.missing_keys.discard(name)
        report.unexpected_keys.clear()
        finalize_loading(model, self._settings, report)
        require_all(model, report.missing_keys, self._source)
        load_generation_config(model, self._source)
        return model.eval().requires_grad_(False)


def load_generation_config(model: Any, source: Source) -> None:
    """Gives the model the generation config that `from_pretrained` would give it."""
    if not model.can_generate():
        return
    if file := gguf_file(source):
        with reading(source):
            sampling.restore(model.generation_config, file.values)
        return
    folder = str(folder_with(source, "generation_config.json"))
    try:
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except OSError:
        model.generation_config = legacy_generation_config(folder)
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot use the generation_config.json of {source}: {error}") from None


def require_all(model: Any, missing: Collection[str], source: Source) -> None:
    """Raises if tensors are missing. An embedder never uses a pooler, so it gets zeros for one."""
    pooler = {name for name in missing if name.startswith("pooler.")}
    if pooler and is_embedder(source):
        for name in pooler:
            model.get_parameter(name).detach().zero_()
        missing = {*missing} - pooler
    if missing:
        others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"{source} lacks its tensor {min(missing)}{others}")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    def hidden(make_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **kwargs | {"disable": True})

    hook = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
