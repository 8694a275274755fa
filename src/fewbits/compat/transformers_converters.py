"""transformers' machinery for renaming, splitting and fusing a checkpoint's tensors.

These names have no underscore, but transformers neither exports nor documents them.
"""

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.initialization import meta_device_safe_creation_ops, no_tie_weights
from transformers.modeling_utils import LoadStateDictConfig

__all__ = [
    "Concatenate", "LoadStateDictConfig", "MergeModulelist", "WeightConverter", "WeightRenaming",
    "convert_and_load_state_dict_in_model", "dot_natural_key", "get_model_conversion_mapping",
    "meta_device_safe_creation_ops", "no_tie_weights", "rename_source_key",
    "revert_weight_conversion",
]  # fmt: skip
