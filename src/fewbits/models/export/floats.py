"""Exporting an ordinary transformers model, with each tensor in the narrowest exact float."""

from collections.abc import Collection
from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer

from fewbits.checkpoints.integrity import UNSEALED
from fewbits.checkpoints.native import narrowest
from fewbits.checkpoints.outputs import EXPORTED_BY, saving
from fewbits.checkpoints.sources import origin_of
from fewbits.compat.transformers_converters import revert_weight_conversion
from fewbits.models.export.target import Output, Target
from fewbits.models.save import write_files
from fewbits.modules import meta_model
from fewbits.modules.carried import carried_of
from fewbits.tensors.core.weights import exact_values
from fewbits.utils.schemas import write_json
from fewbits.utils.versions import RELEASE


class _Supplier(HfQuantizer):
    """Gives `save_pretrained` its tensors. Only a quantizer can give it their metadata too."""

    is_trainable = False

    def __init__(self, state: dict[str, torch.Tensor]) -> None:
        self._state = state

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        return self._state, dict(UNSEALED)


class Float(Target):
    name = "float"
    needs_packed_weights = False
    packs_carried = False

    def write(self, model: Any, output: Output) -> None:
        state = self._state(model)
        kinds = {tensor.dtype for tensor in state.values() if tensor.is_floating_point()}
        config = meta_model.unquantized(model.config)
        config.dtype = kinds.pop() if len(kinds) == 1 else torch.float32
        self._save(model, config, state, output)

    def _state(self, model: Any, without: Collection[str] = ()) -> dict[str, torch.Tensor]:
        """Returns the dequantized state dict, with only one copy of each tied tensor."""
        left_out = {*meta_model.real_ties(model), *without}
        state = model.state_dict(keep_vars=True).items()
        return {name: _as_floats(tensor) for name, tensor in state if name not in left_out}

    def _save(
        self, model: Any, config: Any, state: dict[str, torch.Tensor], output: Output
    ) -> None:
        """Saves `state` through a skeleton, so that transformers writes its usual tensor names."""
        meta_model.declare_real_ties(model, config)
        shell = meta_model.skeleton(config).to(config.dtype)
        shell.config = config
        stored = {k: x.contiguous() for k, x in revert_weight_conversion(shell, state).items()}
        state.clear()  # transformers copies the pieces of a tensor that was split, one by one.
        # The carried tensors have their stored names already.
        stored |= {name: _as_floats(tensor) for name, tensor in carried_of(model).items()}
        save_folder(self.name, model, shell, stored, output)


def save_folder(
    kind: str,
    model: Any,
    shell: Any,
    stored: dict[str, torch.Tensor],
    output: Output,
    config: dict[str, Any] | None = None,
) -> None:
    """Saves tensors under these names, with the files that came with `model`.

    shell: A skeleton for transformers to save, whose config is written unless `config` is given.
    """
    setattr(shell.config, EXPORTED_BY, RELEASE)
    shell.generation_config = getattr(model, "generation_config", None)
    shell.name_or_path, shell.hf_quantizer = origin_of(model), _Supplier(stored)
    with saving(output.path, kind, output.overwrite) as temporary:
        write_files(temporary, shell, None, output.recipe)
        if config is not None:
            write_json(temporary / "config.json", config | {EXPORTED_BY: RELEASE})


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    return narrowest(exact_values(tensor)).contiguous()
