"""Saving a transformers model to a folder."""

import shutil
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel

from fewbits.checkpoints import embedding, sources
from fewbits.checkpoints.companions import TOKENIZER, companion_files, is_among
from fewbits.checkpoints.images import save_processor
from fewbits.checkpoints.outputs import saving
from fewbits.checkpoints.sources import Source
from fewbits.checkpoints.tokenizers import find_tokenizer
from fewbits.errors import InputError, InputTypeError
from fewbits.models.card import UNMEASURED, Card
from fewbits.models.hf_quantizer import METHOD
from fewbits.models.stored import quant_method
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.utils.files import is_taken


def save_model(
    model: Any, folder: Source, *, tokenizer: Any = None, overwrite: bool = False
) -> None:
    """Writes the config, the tokenizer and the weights. A kill at any moment leaves a whole model.

    It adds a model card with the original's name and licence, and no figures.

    Args:
        tokenizer: Defaults to the tokenizer that came with the model, if there was one.
        overwrite: Replaces a model that fewbits saved before, and keeps the folder's other files.
    """
    if not isinstance(model, PreTrainedModel):
        raise InputTypeError(
            f"save_model needs a transformers model, not {type(model).__name__}; "
            "for any other, use save_tensors(model.state_dict(), path)"
        )
    if quant_method(model.config) != METHOD:
        raise InputError("this model is not quantized; call quantize_model first")
    if (origin := Path(sources.origin_of(model))).is_absolute() and not origin.exists():
        cause = (
            f"{origin} is gone, with the tokenizer and the other files that came with this model"
        )
        if overwrite and is_taken(Path(folder)):
            raise InputError(
                f"{cause}, so {folder} would lose its own; set model.name_or_path to their new "
                'place, or to "" to save without them'
            )
        warnings.warn(f"{cause}, so they are not saved", stacklevel=2)
    documents = Card(sources.origin_of(model), model, METHOD).documents(
        [UNMEASURED],
        ["It was saved from Python, by `fewbits.save_model`, and may have been trained further."],
    )
    with saving(Path(folder), METHOD, overwrite, documents) as temporary:
        write_files(temporary, model, tokenizer, None)


def write_files(folder: Path, model: Any, tokenizer: Any, recipe: Recipe | None) -> None:
    """Writes the model into a temporary folder, and copies the files that came with it.

    tokenizer: Replaces the tokenizer that came with the model.
    """
    _save_pretrained(model, folder)
    origin = sources.origin_of(model)
    if tokenizer is None and origin and sources.is_gguf(origin):
        tokenizer = find_tokenizer(origin)
    for name, path in companion_files(origin).items():
        if tokenizer is None or not is_among(name, TOKENIZER):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    save_processor(origin, folder)
    embedding.save_pipeline(model, folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if recipe is not None:
        recipe.save(folder / "recipe.toml")


def _save_pretrained(model: Any, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save, such as a temperature
    # without do_sample. Many published models have those.
    settings = model.generation_config if model.can_generate() else None
    try:
        if settings is not None:
            model.generation_config = GenerationConfig()
        # Loading maps a shard privately, which Linux refuses if it is larger than memory.
        model.save_pretrained(folder, save_original_format=False, max_shard_size="5GB")
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None
    finally:
        if settings is not None:
            model.generation_config = settings
    if settings is not None:
        settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    # transformers records the first parameter's dtype, which may be one that it keeps in float32.
    dtypes = Counter(weight.dtype for weight in model.parameters() if isinstance(weight, Tensor))
    if len(dtypes) > 1 or (dtypes and model.dtype not in dtypes):
        model.config.dtype = dtypes.most_common(1)[0][0]
        model.config.save_pretrained(folder)
