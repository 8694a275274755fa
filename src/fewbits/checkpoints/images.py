"""Reads an image, and loads the processor that prepares images for a model.

Importing this module loads neither torch nor transformers, so that a bad file is refused at once.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fewbits.checkpoints import sources
from fewbits.checkpoints.companions import PROCESSOR, TOKENIZER, folder_with
from fewbits.checkpoints.headers import reading
from fewbits.checkpoints.sources import Source
from fewbits.errors import InputError
from fewbits.utils.schemas import read_json, write_json

MOST_PIXELS = 120_000_000  # more than a camera of 108 megapixels gives
# Pillow knows other kinds too, of which some are opened by running another program.
KINDS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
_SETTINGS = "processor_config.json", "preprocessor_config.json"


def read_image(path: Source) -> Image.Image:
    """Returns an image in RGB as a viewer shows it: upright, and on white if it is transparent."""
    if not Path(path).is_file():
        is_folder = Path(path).is_dir()
        raise InputError(
            f"{path} is a folder, not an image" if is_folder else f"there is no file {path}"
        )
    return decode_image(Path(path), str(path))


def decode_image(source: Path | BinaryIO, path: str) -> Image.Image:
    """path: what an error calls the image."""
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(source, formats=[kind for kind in KINDS if kind in Image.OPEN]) as file:
                if file.width * file.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                return _in_rgb(ImageOps.exif_transpose(file))
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} has over {MOST_PIXELS:,} pixels, the most that fewbits reads; scale it down"
        ) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image that fewbits reads; give one of {', '.join(KINDS)}"
        ) from None
    except PermissionError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow's decoders raise each.
        raise InputError(f"{path} is truncated or damaged ({error}); replace it") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, and not scale them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = max(1.0 if image.mode == "F" else 65535.0, values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_processor(source: Source) -> Any:
    """Returns a model's processor for images and text, or its image processor if it takes no text.

    The parts for video and audio are left out, since they need libraries that images do not.
    """
    import transformers  # It is slow to import.

    sources.check_source(source := sources.located(source))
    config: Any = None if sources.is_gguf(source) else _config_with_images(source)
    if config and getattr(config, "vision_config", None) is None:
        return load_image_processor(source)
    with _settings_of(source, *TOKENIZER) as folder:
        files = (path for name in _SETTINGS if (path := folder / name).is_file())
        named = next(filter(None, (read_json(path).get("processor_class") for path in files)), "")
        kind = getattr(transformers, named, None) or transformers.PROCESSOR_MAPPING[type(config)]
        return _for_images_alone(kind, folder, source)


def load_image_processor(source: Source) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with _settings_of(source) as folder:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def save_processor(source: Source, folder: Path) -> None:
    """Writes the processor's files if `source` is a GGUF file that has a projector."""
    from fewbits.gguf.file.projector import image_settings, processor_settings

    if (file := sources.gguf_file(source)) and (projector := file.projector):
        with reading(projector.path):
            for name, read in zip(_SETTINGS, (processor_settings, image_settings), strict=True):
                write_json(folder / name, read(projector.values))


def _config_with_images(source: Source) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder_with(source), trust_remote_code=False)
    except ValueError as error:
        raise InputError(f"transformers cannot read the config of {source}: {error}") from None
    if getattr(config, "vision_config", None) is None and not hasattr(config, "num_channels"):
        raise InputError(
            f"{source} takes no images: a {config.model_type} model has no vision tower"
        )
    return config


@contextmanager
def _settings_of(source: Source, *patterns: str) -> Iterator[Path]:
    """Yields a folder with the processor's files and these others, and words the block's errors."""
    if file := sources.gguf_file(source):
        if not file.projector:
            raise InputError(
                file.doubt
                or f"{source} takes no images, as there is no mmproj file of it beside it"
            )
        with TemporaryDirectory(prefix="fewbits-") as scratch:
            save_processor(source, Path(scratch))
            with _explained(source):
                yield Path(scratch)
        return
    if not any(sources.file_of(source, name) for name in _SETTINGS):
        sources.require_reachable(source, *_SETTINGS)
        raise InputError(
            f"{source} has no {' or '.join(_SETTINGS)}, which say how to prepare its images; "
            "copy them from the original model"
        )
    folder = Path(folder_with(source, *PROCESSOR, *patterns))
    with _explained(source):
        yield folder


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises the base class itself.
        cause = " ".join(str(error).split())
        raise InputError(f"transformers cannot load the processor of {source}: {cause}") from None


class _Absent(dict[str, Any]):
    """Takes the place of a processor's part. It is a dict so that the processor can be printed."""

    num_frames = fps = None
    model_input_names = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError(
            "fewbits loads a processor for images and text, and not for video or audio"
        )


def _for_images_alone(kind: Any, folder: Path, source: Source) -> Any:
    from fewbits.checkpoints.tokenizers import load_tokenizer  # It imports transformers.

    parts = kind.get_attributes()
    absent = {name: _Absent() for name in parts if "image" not in name and "tokenizer" not in name}
    given = {"tokenizer": load_tokenizer(source)} if sources.is_gguf(source) else {}
    # SmolVLM's processor insists on num2words, with which it only counts a video's frames.
    with (
        patch.object(kind, "check_argument_for_proper_class"),
        patch.dict(vars(sys.modules[kind.__module__]), num2words=str),
    ):
        processor = kind.from_pretrained(folder, trust_remote_code=False, **absent, **given)
    if not processor.chat_template:
        processor.chat_template = load_tokenizer(source).chat_template
    processor.tokenizer.chat_template = processor.tokenizer.chat_template or processor.chat_template
    return processor
