"""transformers models without their weights, and putting stored tensors into them."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from fewbits.checkpoints.listing import Listing
from fewbits.checkpoints.sources import Source, is_gguf


def model_class(config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def _build(config: Any) -> Any:
    kind = model_class(config)
    if hasattr(kind, "from_config"):
        return kind.from_config(config, trust_remote_code=False)
    return kind._from_config(config)


def unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    return config


def skeleton(config: Any) -> Any:
    """A model's modules, with no values."""
    try:
        with torch.device("meta"):
            return _build(unquantized(config))
    except (RuntimeError, ArithmeticError, TypeError, AssertionError) as error:
        raise ValueError(f"the config of {config.name_or_path} makes no model: {error}") from None


def require_enough(listing: Listing, config: Any, source: Source) -> None:
    """Memory is set aside as the config says, which must not be far beyond the files."""
    model, held = skeleton(config), sum(tensor.elements for tensor in listing.tensors)
    if (wanted := model.num_parameters()) > 2 * held:
        raise ValueError(f"{source} holds {held:,} values, but its config calls for {wanted:,}")


def without_weights(source: Source, config: Any) -> Any:
    """Its buffers are real, since computed ones, as rotary frequencies, are in no file."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    config = unquantized(config)
    config.dtype, config.name_or_path = torch.float32, str(source)
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = _build(config)
    if model.can_generate() and not is_gguf(source):
        with suppress(OSError):  # most models have this file, but none needs it
            model.generation_config = transformers.GenerationConfig.from_pretrained(str(source))
    return model.eval()


class Destination(NamedTuple):
    name: str  # in the model
    converter: Any  # that joins or splits stored tensors to make it, if one does
    pattern: str | None  # that of the converter's which matched


class Loader:
    """Uses transformers' own code, which knows how stored tensors are renamed and fused."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._conversions: list[Any] = get_model_conversion_mapping(model)

    def destinations(self, keys: Iterable[str]) -> dict[str, Destination]:
        """A stored tensor that the model has no use for is left out."""
        renamings, converters = (
            [each for each in self._conversions if isinstance(each, kind)]
            for kind in (loading.WeightRenaming, loading.WeightConverter)
        )
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        state, prefix, found = self._model.state_dict(), self._model.base_model_prefix, {}
        for key in keys:
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)  # type: ignore[arg-type]
            if name in state:
                found[key] = Destination(name, by_pattern.get(pattern or ""), pattern)
            elif key in state:
                found[key] = Destination(key, None, None)
        return found

    def load(self, stored: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """In float32."""
        settings = LoadStateDictConfig(
            device_map={"": device}, dtype=torch.float32, weight_mapping=self._conversions
        )
        with _no_progress_bars():
            report, _ = loading.convert_and_load_state_dict_in_model(
                self._model, dict(stored), settings
            )
        for mismatch in report.mismatched_keys:
            raise wrong_shape(*mismatch)


def wrong_shape(name: str, found: Iterable[int], wanted: Iterable[int]) -> ValueError:
    return ValueError(f"{name} has shape {list(found)}, but the config says {list(wanted)}")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    def hidden(make_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **kwargs | {"disable": True})

    hook = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
