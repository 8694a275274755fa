"""What a projector file says of images: how they are prepared, and the tokens that mark them.

llama.cpp keeps a vision tower and its connector in a file of their own, whose name has "mmproj" in
it. `gguf/model/towers.py` has each family's config and tensors.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fewbits.contents.listing import Finite, positive
from fewbits.errors import InputError
from fewbits.utils.schemas import checked, parse_json

Values = Mapping[str, Any]
Size = Callable[..., int]  # takes a key after "clip.vision.", and any default
TYPE, MERGE = "clip.projector_type", "projector.scale_factor"
# It holds, as JSON, the image processor's settings that differ from what llama.cpp does.
_OWN = "fewbits.image_processor"
_STATISTICS = {"image_mean": 0.0, "image_std": 1.0}  # with the values that change nothing
_PLAIN = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
_UNUSED = re.compile(r"<unused\d+>|\[PAD\d+\]")
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3


class Family(NamedTuple):
    """The models that have one type of projector."""

    models: dict[str, str]  # transformers' model type, by the language file's architecture
    processor: str
    image_processor: str
    marks: dict[str, str]  # the tokens that llama.cpp puts around an image, by transformers' names
    placeholders: dict[str, str]  # llama.cpp needs none of these, so a file may lack them
    images: Callable[[Size], dict[str, Any]]  # gives the image processor's settings
    limits: dict[str, str] = {}  # noqa: RUF012 - the key for each entry of its `size`
    settings: Callable[[Size], dict[str, int]] = lambda size: {}  # gives the processor's own


def _tile_tokens(size: Size, merge: int) -> int:
    return (size("image_size") // size("patch_size") // size(MERGE, merge)) ** 2


def _qwen_images(size: Size) -> dict[str, Any]:
    token = (2 * size("patch_size")) ** 2
    limits = size("image_min_pixels", 8 * token), size("image_max_pixels", 4096 * token)
    edges = dict(zip(("shortest_edge", "longest_edge"), limits, strict=True))
    return {"size": edges, "patch_size": size("patch_size"), "resample": _BICUBIC}


# By the projector's type. Each default is llama.cpp's, from its tools/mtmd.
FAMILIES = {
    "idefics3": Family(
        {"llama": "idefics3"}, "Idefics3Processor", "Idefics3ImageProcessor",
        {"fake_image_token": "<fake_token_around_image>"}, {"image_token": "<image>"},
        lambda size: {
            "size": {"longest_edge": size("preproc_image_size", size("image_size"))},
            "max_image_size": {"longest_edge": size("image_size")},
            "do_image_splitting": True, "resample": _LANCZOS,
        },
        {"longest_edge": "preproc_image_size"},
        lambda size: {"image_seq_len": _tile_tokens(size, 1)},
    ),
    "gemma3": Family(
        {"gemma3": "gemma3"}, "Gemma3Processor", "Gemma3ImageProcessor",
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        {"image_token": "<image_soft_token>"},
        lambda size: {
            "size": dict.fromkeys(("height", "width"), size("image_size")), "resample": _BILINEAR,
        },
        settings=lambda size: {"image_seq_length": _tile_tokens(size, 4)},
    ),
    "gemma4v": Family(
        {"gemma4": "gemma4"}, "Gemma4Processor", "Gemma4ImageProcessor",
        {"boi_token": "<|image>", "eoi_token": "<image|>"},
        {f"{kind}_token": f"<|{kind}|>" for kind in ("image", "video", "audio")}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
        lambda size: {
            "patch_size": size("patch_size"), "pooling_kernel_size": size(MERGE, 3),
            "max_soft_tokens": 280, "resample": _BICUBIC,
        },
    ),
    "qwen3vl_merger": Family(
        {
            "qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe",
            "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe",
        },
        "Qwen3VLProcessor", "Qwen2VLImageProcessor",
        {f"vision_{end}_token": f"<|vision_{end}|>" for end in ("start", "end")},
        {f"{kind}_token": f"<|{kind}_pad|>" for kind in ("image", "video")},
        _qwen_images,
        {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"},
    ),
}  # fmt: skip


def type_of(values: Values) -> str:
    """Returns a projector's type. A file that has an audio tower too keeps it under another key."""
    return str(values.get(TYPE) or values.get("clip.vision.projector_type"))


def tokens_of(values: Values, vocabulary: Sequence[str]) -> dict[str, str]:
    """Returns the family's tokens by transformers' names, or raises if an image needs another.

    An unused token stands in for a missing placeholder, as in files of Gemma 3 that end before it.
    """
    family, known = FAMILIES[type_of(values)], {*vocabulary}
    spare = (x for x in reversed(vocabulary) if _UNUSED.fullmatch(x))
    found = {k: x for k, x in family.marks.items() if x in known}
    for name, token in family.placeholders.items():
        if held := token if token in known else next(spare, None):
            found[name] = held
    for name, token in (*family.marks.items(), ("image_token", family.placeholders["image_token"])):
        if name not in found:
            raise InputError(f"the model has no token {token}")
    return found


def _sizes(values: Values) -> Size:
    def size(name: str, default: int | None = None) -> int:
        return positive(values.get(key := f"clip.vision.{name}", default), key)

    return size


def processor_settings(values: Values) -> dict[str, Any]:
    """Returns what processor_config.json would hold."""
    family = FAMILIES[type_of(values)]
    return {"processor_class": family.processor} | family.settings(_sizes(values))


def image_settings(values: Values) -> dict[str, Any]:
    """Returns what preprocessor_config.json would hold."""
    family = FAMILIES[type_of(values)]
    settings = _PLAIN | family.images(_sizes(values))
    own = parse_json(str(values.get(_OWN, "{}")), dict, _OWN)
    settings |= {name: own[name] for name in settings if name in own}
    for name in _STATISTICS:
        key = f"clip.vision.{name}"
        found = checked(values.get(key), list[Finite], key)
        if len(found) != 3 or (name == "image_std" and min(found) <= 0):
            raise InputError(f"its {key} cannot be {found!r:.60}")
        settings[name] = found
    return settings | {"do_normalize": True, "image_processor_type": family.image_processor}


def image_keys(values: Values, settings: Values) -> tuple[dict[str, Any], list[str]]:
    """Returns the keys for an image processor's settings, and those that llama.cpp will not follow.

    values: The keys that describe the tower.
    """
    family, keys = FAMILIES[type_of(values)], dict[str, Any]()
    for name, neutral in _STATISTICS.items():
        found = settings[name] if settings.get("do_normalize") else neutral
        each = found if isinstance(found, list | tuple) else [found] * 3
        keys[f"clip.vision.{name}"] = [*map(float, each)]
    for entry, key in family.limits.items():
        if limit := (settings.get("size") or {}).get(entry):
            keys[f"clip.vision.{key}"] = int(limit)
    followed = _PLAIN | family.images(_sizes({**values, **keys}))
    own = {k: settings[k] for k, x in followed.items() if settings.get(k) not in (x, None)}
    return keys | ({_OWN: json.dumps(own)} if own else {}), [*own]
