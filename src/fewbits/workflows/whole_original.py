"""The original held whole in its stored dtype, which takes half the memory of float32."""

from typing import Any

import torch

from fewbits.checkpoints.headers import list_files
from fewbits.checkpoints.sources import weight_files
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.models import load
from fewbits.numeric.budgets import format_size
from fewbits.numeric.recipes import Recipe
from fewbits.utils.limits import memory_limit
from fewbits.workflows.source_model import SourceModel

_MOST_OF_MEMORY = 0.7


class WholeOriginal:
    """dtype: the narrowest that holds every stored matrix exactly."""

    def __init__(self, source_model: SourceModel) -> None:
        self._source_model = source_model
        tensors = list_files(weight_files(source_model.source), {}).tensors
        stored = {t.storage for t in tensors if len(t.shape) > 1 and "float" in t.storage}
        self.dtype = stored.pop() if stored in ({"bfloat16"}, {"float16"}) else "float32"

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be held whole, or None if it can."""
        device, skeleton = self._source_model.device, self._source_model.skeleton
        size = skeleton.num_parameters() * getattr(torch, self.dtype).itemsize
        limit = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory_limit()
        if size <= _MOST_OF_MEMORY * limit:
            return None
        return f"its {format_size(size)} are too much for {format_size(limit)} of memory"

    def in_torch(self) -> Any:
        """Loads it as transformers would run it."""
        given = self._source_model
        dtype = getattr(torch, self.dtype)
        return load.load_original(given.source, given.config, given.device, dtype)

    def on_kernels(self, original: FloatModel) -> Any:
        """Returns a copy that computes in float32, and that the engine can run in batches."""
        recipe = Recipe(self.dtype, self.dtype, compute=None, activations="float32", kv_cache=None)
        model, _ = self._source_model.quantized(original, recipe, None, RunContext())
        return model
