"""Exporting an ordinary transformers model, with each tensor in the narrowest exact float."""

from collections.abc import Collection
from typing import Any

import torch

from fewbits.checkpoints.native import narrowest
from fewbits.checkpoints.outputs import EXPORTED_BY, require_replaceable
from fewbits.io.export.target import Output, Target
from fewbits.io.save import write_files
from fewbits.modules import meta_model
from fewbits.tensors.core.weights import exact_values
from fewbits.utils.files import staged
from fewbits.utils.versions import RELEASE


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
        return {
            name: narrowest(exact_values(tensor)).contiguous()
            for name, tensor in state
            if name not in left_out
        }

    def _save(
        self, model: Any, config: Any, state: dict[str, torch.Tensor], output: Output
    ) -> None:
        """Saves `state` through a skeleton, so that transformers writes its usual tensor names."""
        require_replaceable(output.path, self.name)
        setattr(config, EXPORTED_BY, RELEASE)
        meta_model.declare_real_ties(model, config)
        shell = meta_model.skeleton(config).to(config.dtype)
        shell.config, shell.generation_config = config, getattr(model, "generation_config", None)
        shell.name_or_path = model.name_or_path
        with staged(output.path, output.overwrite) as temporary:
            write_files(temporary, shell, None, output.recipe, state)
