"""`quantize_model`: quantizing a model in memory, and making it ready to run and to save."""

from typing import TypeVar

from torch import nn

from fewbits.errors import InputTypeError
from fewbits.execution.distributed import Ranks
from fewbits.execution.run_context import RunContext, Track, untracked
from fewbits.modules.parameters import is_transformers_model
from fewbits.quantization.api import quantize_in_place

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    recipe: object = None,
    method: str | None = None,
    calibration: object = None,
    distill: bool = False,
    *,
    track: Track = untracked,
    distributed: bool = True,
) -> Model:
    """Replaces the weights of a model's layers by packed ones.

    The model is changed in place and returned. If anything fails, it is left as it was.

    Args:
        recipe: A Recipe, or just the weights' format. The default is int4:g32, or the recipe that
            `training.prepare` trained the model for.
        method: "nearest", "search", "gptq" or "autoround". The default is "gptq" with calibration
            and "search" without.
        calibration: Inputs to the model, in any form that `evaluate` takes. Without them, the last
            two methods have a language model write its own.
        distill: After rounding, tunes the scales, norms and biases to match the original's outputs.
            An eighth of the calibration is held out, and the model is never made worse on that.
        track: Wraps each long loop as `track(items, label)`. rich's `track` and `tqdm` both fit.
        distributed: If torch.distributed is set up, all ranks make this call and share the samples.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    run_context = RunContext(track, Ranks.current() if distributed else Ranks())
    applied = quantize_in_place(model, recipe, method, calibration, run_context, distill)
    if is_transformers_model(model):
        from fewbits.models.hf_quantizer import adopt  # This imports transformers.

        adopt(model, applied.recipe, applied.method)
    return model
