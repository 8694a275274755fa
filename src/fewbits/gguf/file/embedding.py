"""An embedding model's description in a GGUF file.

llama.cpp has a key for pooling, and for a few architectures tensors for linear layers after it.
One key of our own holds what is left to the caller there, such as prompts and normalizing.
"""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import PoolingType

from fewbits.contents.fields import Array
from fewbits.contents.pipeline import Dense, Normalize, Pipeline, Step
from fewbits.errors import InputError
from fewbits.gguf.file import blocks
from fewbits.gguf.file.reader import GgufFile
from fewbits.utils.schemas import check_keys, checked, parse_json

if TYPE_CHECKING:
    import torch

KEY = "fewbits.embedding"
POOLING = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
# In the order in which llama.cpp applies them. Qwen3.5 has the first, which precedes pooling.
_LAYERS = "cls.output", "dense_2", "dense_3"
TENSORS = tuple(f"{layer}.{part}" for layer in _LAYERS for part in ("weight", "bias"))
_FIELDS = {"prompts": dict[str, str], "include_prompt": bool, "max_seq_length": int | None}


def pooling_in(file: GgufFile) -> int:
    key = f"{file.architecture}.pooling_type"
    return int(checked(file.values.get(key, 0), PoolingType, key))


def is_embedder(file: GgufFile) -> bool:
    return pooling_in(file) in POOLING.values()


def read(file: GgufFile) -> Pipeline | None:
    """Returns the description that a file gives, or None if it is not an embedder's."""
    try:
        modes = [mode for mode, kind in POOLING.items() if kind == pooling_in(file)]
        return _described(file, modes[0]) if modes else None
    except InputError as error:
        raise InputError(f"cannot read {file.path}: {error}") from None


def _described(file: GgufFile, mode: str) -> Pipeline:
    own = parse_json(str(file.values.get(KEY, "{}")), dict, KEY)
    check_keys(own, _FIELDS | {"normalize": bool}, f"{KEY}.")
    fields = {name: own[name] for name in _FIELDS if name in own}
    if (length := fields.get("max_seq_length")) is not None and length < 1:
        raise InputError(f"the max_seq_length in its {KEY} cannot be {length}")
    steps: list[Step] = []
    width = file.values.get(f"{file.architecture}.embedding_length")
    for layer in _LAYERS:
        weight, bias = (_values(file, f"{layer}.{part}") for part in ("weight", "bias"))
        if weight is None and bias is None:
            continue
        fits = weight is not None and weight.shape[1:] == (width,)
        if weight is None or not fits or (bias is not None and bias.shape != weight.shape[:1]):
            raise InputError(f"its {layer} is not a linear layer with {width} inputs")
        steps.append(Dense(weight, bias))
        width = len(weight)
    # llama.cpp's programs normalize unless they are told not to.
    return Pipeline((mode,), (*steps, *[Normalize()] * own.get("normalize", True)), **fields)


def _values(file: GgufFile, name: str) -> "torch.Tensor | None":
    if (listed := next((x for x in file.listing.tensors if x.name == name), None)) is None:
        return None
    import torch  # It is slow to import, and most files have no such tensor.

    if listed.refusal:
        raise InputError(f"{name} {listed.refusal}")
    if not np.isfinite(values := blocks.as_floats(file.fetch(name), file.kinds[name])).all():
        raise InputError(f"{name} holds NaN or infinity")
    return torch.from_numpy(values)


def own_values(pipeline: Pipeline) -> dict[str, Any]:
    """Returns our own key. Raises if llama.cpp would pool other tokens, or in another way."""
    modes = pipeline.pooling
    if len(modes) > 1 or modes[0] not in POOLING:
        raise refusal(f"pooling by {' and '.join(modes)}, as it has only {', '.join(POOLING)}")
    if pipeline.prompt:
        raise InputError(
            f"llama.cpp would not put the default prompt {pipeline.prompt!r:.60} before a text; "
            "choose another kind of file, or set default_prompt_name to null in "
            "config_sentence_transformers.json and send the prompt with each text"
        )
    if any(pipeline.prompts.values()) and not pipeline.include_prompt and modes[0] != "lasttoken":
        raise refusal("include_prompt=False, as it pools a prompt's tokens too")
    if pipeline.chat_template is not None:
        raise refusal("chat template to a text that it embeds")
    own = {name: getattr(pipeline, name) for name in _FIELDS} | {"prompts": {**pipeline.prompts}}
    return {KEY: json.dumps(own | {"normalize": Normalize() in pipeline.steps[-1:]})}


def folded(pipeline: Pipeline, width: int) -> tuple[Array, Array] | None:
    """Returns the weight and the bias of one layer that does all that follows pooling.

    It returns None if normalizing is all, and raises if the rest is not linear.
    """
    steps = [*pipeline.steps]
    while Normalize() in steps[-1:]:
        steps.pop()
    if not steps and (pipeline.truncate_dim or width) >= width:
        return None
    weight, bias = np.eye(width), np.zeros(width)
    for step in steps:
        if not isinstance(step, Dense):
            raise refusal(f"{type(step).__name__} module")
        if step.activation != "Identity":
            raise refusal(f"Dense module, which has the activation {step.activation}")
        matrix = step.weight.double().numpy()
        matrix = matrix if step.residual is None else matrix + step.residual.numpy()
        if matrix.shape[1] != len(weight):
            raise InputError(f"a Dense module of {matrix.shape[1]} inputs is given {len(weight)}")
        weight, bias = matrix @ weight, matrix @ bias
        bias = bias if step.bias is None else bias + step.bias.numpy()
    kept = slice(pipeline.truncate_dim)
    return weight[kept].astype(np.float32), bias[kept].astype(np.float32)


def refusal(what: str) -> InputError:
    return InputError(f"llama.cpp would not apply this model's {what}; choose another kind of file")
