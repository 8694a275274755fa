"""Giving transformers' `save_pretrained` the digests, the manifest and the safety of our saving."""

import inspect
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from fewbits.checkpoints.embedding import is_bare, save_pipeline
from fewbits.checkpoints.integrity import seal
from fewbits.checkpoints.native import narrowest
from fewbits.checkpoints.outputs import saving
from fewbits.compat.transformers_loading import saves_adapter
from fewbits.execution.distributed import Ranks
from fewbits.modules.carried import carried_of
from fewbits.tensors.core.weights import exact_values


def save_through_fewbits(method: str) -> None:
    """Wraps `save_pretrained`, for models of this quantization method or with carried tensors.

    transformers has no hook that runs after saving. A wrapper on each model would make a cycle of
    references, and so keep the model's memory until the next garbage collection.
    """
    save = PreTrainedModel.save_pretrained
    signature = inspect.signature(save)

    @wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        settings = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
        is_ours = getattr(settings, "quant_method", None) == method
        if saves_adapter(model) or not (is_ours or (settings is None and carried_of(model))):
            return save(model, *args, **kwargs)
        _, *given = signature.bind(model, *args, **kwargs).arguments.items()
        options = dict(given)
        options |= options.pop("kwargs", {})
        if not is_ours:
            state = options.get("state_dict") or model.state_dict()
            carried = {name: narrowest(exact_values(x)) for name, x in carried_of(model).items()}
            options["state_dict"] = {**state, **carried}
            return save(model, **options)
        _save(save, model, Path(options.pop("save_directory")), options)
        return None

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign,assignment]


def _save(save: Any, model: Any, folder: Path, options: dict[str, Any]) -> None:
    if not (options.get("is_main_process", True) and Ranks.current().is_first):
        save(model, folder, **options)
        return
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; give save_pretrained a folder")
    pushes = options.pop("push_to_hub", False)
    if variant := options.get("variant"):  # It joins the folder's weights, and replaces none.
        save(model, folder, **options)
        for path in folder.glob("model.*.safetensors"):
            if path.name.removeprefix(f"model.{variant}").startswith((".", "-0")):
                seal(path)
    else:
        with saving(folder, None) as temporary:
            save(model, temporary, **options)
            if is_bare(model):
                save_pipeline(model, temporary)
    if pushes:  # transformers would upload the files before they had their digests.
        known = inspect.signature(model.push_to_hub).parameters
        passed = {key: value for key, value in options.items() if key in known}
        model.push_to_hub(**{"repo_id": folder.resolve().name} | passed)
