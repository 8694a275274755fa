"""Runs a vision-language model's tower, and gives the engine the rows that it makes."""

import inspect
import re
from collections import deque
from collections.abc import Mapping
from itertools import groupby
from threading import Lock
from typing import Any, NoReturn

import numpy as np
import torch
import xxhash

from fewbits.errors import InputError, InputTypeError
from fewbits.inference.fusion.layer_runs import with_replaced
from fewbits.inference.fusion.vision import VISION_MODELS, vision_of
from fewbits.inference.runners import graph_runner, without_peft
from fewbits.runtime.images import AXES, KEPT_BYTES, Image, Prompt, Shown

_TEXT_INPUTS = "input_ids", "attention_mask"
_MEDIA = re.compile("pixel|image|video|audio|input_features|per_grid")
_KEPT_PROMPTS = 8


def require_images(config: Any) -> None:
    """Raises unless the engine can show images to a model with this config."""
    if vision_of(config):
        return
    if getattr(config, "vision_config", None) is None:
        raise InputError(f"this {config.model_type} model has no vision tower, and takes no images")
    raise InputError(
        f"fewbits shows images to {', '.join(VISION_MODELS)}; for {config.model_type}, call the "
        "model's own generate"
    )


def beside_text(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a processor's outputs that are not about the tokens, such as the pixels."""
    others = {k: x for k, x in inputs.items() if x is not None and k not in _TEXT_INPUTS}
    return {k: x for k, x in others.items() if not k.endswith("token_type_ids")}


def require_known(model: Any, inputs: Mapping[str, Any]) -> None:
    """Raises unless each input is one that a processor makes for this model."""
    taken = inspect.signature(without_peft(model).forward).parameters
    if unknown := [x for x in beside_text(inputs) if x not in taken or not _MEDIA.search(x)]:
        raise InputTypeError(
            f"generate and {type(model).__name__} take no {', '.join(sorted(unknown))}"
        )


class _ReachedError(Exception):
    """Carries the arguments with which a model calls its text decoder."""


def _reach(**arguments: Any) -> NoReturn:
    raise _ReachedError(arguments)


def _decoder_arguments(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Runs transformers' own code up to the decoder, on a copy, since other threads may run too."""
    decoder = model.get_decoder()
    path = next(name for name, module in model.named_modules() if module is decoder)
    stopped = with_replaced(model, f"{path}.forward", _reach)
    try:
        with torch.no_grad():
            stopped(**inputs, use_cache=False)
    except _ReachedError as reached:
        arguments: dict[str, Any] = reached.args[0]
        return arguments
    except ValueError as error:
        raise InputError(f"the images do not match their tokens: {error}") from None
    raise RuntimeError(f"{type(model).__name__} did not call its decoder")


def prompts_of(model: Any, inputs: Mapping[str, Any]) -> list[Prompt]:
    """Returns a prompt for each row of a processor's outputs, without its padding."""
    model = without_peft(model)
    require_images(model.config)
    vision: Any = vision_of(model.config)
    given = {
        name: torch.as_tensor(x).to(model.device)
        if isinstance(x, torch.Tensor | np.ndarray | list)
        else x
        for name, x in inputs.items()
    }
    given = {k: x.to(model.dtype) if _is_float(x) else x for k, x in given.items()}
    by_token = (x for x in given if x in _TEXT_INPUTS or x.endswith("token_type_ids"))
    given |= {x: torch.atleast_2d(given[x]) for x in by_token if given[x] is not None}
    takes_grid = "image_grid_thw" in inspect.signature(model.forward).parameters
    if takes_grid and "pixel_values" in given and "image_grid_thw" not in given:
        raise InputError("pixel_values need their image_grid_thw; pass all the processor's outputs")
    ids = given["input_ids"]
    is_real = given.get("attention_mask", torch.ones_like(ids)).bool()
    if vision.bidirectional:  # The model would make masks that are quadratic in the length.
        given["attention_mask"] = {}
    arguments = _decoder_arguments(model, given)
    names = (f"{kind}_token_id" for kind in ("image", "video", "audio"))
    marks = [x for name in names if (x := getattr(model.config, name, None)) is not None]
    is_given = torch.isin(ids, ids.new_tensor(marks)) & is_real
    if not is_given.any():
        raise InputError("the prompt has no tokens for its images; give the processor both")
    levels = arguments["inputs_embeds"][is_given], *(arguments.get("deepstack_visual_embeds") or ())
    rows, positions = torch.stack(levels).float().cpu().numpy(), arguments.get("position_ids")
    if not np.isfinite(rows).all():
        raise InputError("the vision tower gave NaN or infinity for these images")
    is_two_way = vision.is_bidirectional(model.config)
    prompts, done = [], 0
    for index, (tokens, real) in enumerate(zip(ids, is_real, strict=True)):
        tokens, images, start = tokens[real].tolist(), [], 0
        for token, run in groupby(tokens):
            end = start + len([*run])
            if token in marks:
                own, offsets = rows[:, done : (done := done + end - start)], None
                if positions is not None and positions.ndim == 3:
                    offsets = _offsets(positions[-AXES:, index, real].cpu().numpy(), start, end)
                digest = xxhash.xxh3_64(own.tobytes() + np.array(offsets, float).tobytes())
                sees_ahead = is_two_way and token != getattr(model.config, "audio_token_id", None)
                images.append(Image(start, own, -1 - digest.intdigest() // 2, sees_ahead, offsets))
            start = end
        prompts.append(Prompt(tokens, images))
    return prompts


def _is_float(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _offsets(positions: Any, start: int, end: int) -> Any:
    """Returns the positions of an image's tokens and of the next, from where text would go on."""
    own = positions[:, start : end + 1]
    if end == positions.shape[1]:
        own = np.column_stack([own, np.full(AXES, own.max() + 1)])
    return own - own[:, 0].min()


class RecentPrompts:
    """Keeps the rows of the latest images, since each turn of a conversation sends them again."""

    def __init__(self, model: Any) -> None:
        self._model, self._lock, self._kept = model, Lock(), deque[tuple[object, Prompt]]()

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()

    def _keep(self, key: object, prompt: Prompt) -> None:
        (kept := self._kept).append((key, prompt))
        while len(kept) > _KEPT_PROMPTS or (
            len(kept) > 1 and sum(each.image_bytes for _, each in kept) > KEPT_BYTES
        ):
            kept.popleft()

    def of(self, inputs: Mapping[str, Any]) -> Prompt:
        if "input_ids" not in inputs:
            raise InputError(
                "a prompt that is a mapping needs input_ids, as a processor gives them"
            )
        ids = torch.atleast_2d(torch.as_tensor(inputs["input_ids"]))
        if len(ids) != 1:
            raise InputError(f"submit takes one prompt at a time, and these inputs hold {len(ids)}")
        mask = torch.as_tensor(inputs.get("attention_mask", torch.ones_like(ids))).view_as(ids)
        tokens = ids[mask.bool()].tolist()
        if not (others := beside_text(inputs)):
            return Prompt(tokens)
        digest = xxhash.xxh3_64()
        for name, value in others.items():
            values = torch.as_tensor(value).cpu().contiguous()
            digest.update(repr((name, values.shape, values.dtype)).encode())
            digest.update(values.flatten().view(torch.uint8).numpy().data)
        # The runner is replaced whenever the model changes.
        wanted = graph_runner(self._model), digest.intdigest()
        with self._lock:  # Two towers at once would only take turns on the same cores.
            for key, (known, images) in self._kept:
                end, mark = images[-1].end, known[images[-1].start]
                is_same = tokens[:end] == known[:end] and mark not in tokens[end:]
                if key == wanted and is_same:
                    return Prompt(tokens, images)
            (prompt,) = prompts_of(self._model, inputs)
            self._keep(wanted, prompt)
            return prompt


def show(model: Any, processor: Any, image: Any) -> Shown:
    is_gemma3 = model.config.model_type == "gemma3"  # It writes the token that opens an image.
    token = str(getattr(processor, "boi_token" if is_gemma3 else "image_token"))
    inputs = processor(text=token, images=[image], add_special_tokens=False, return_tensors="pt")
    (prompt,) = prompts_of(model, inputs)
    text = processor.tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
    return Shown(token, text, prompt)
