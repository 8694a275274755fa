"""Turning a user's images into batches, or into questions for a vision-language model."""

import hashlib
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from fewbits.checkpoints.images import load_processor, read_image
from fewbits.errors import InputError
from fewbits.execution.batches import is_causal, longest_context
from fewbits.quantization.image_replies import REPLY_TOKENS, Question
from fewbits.utils import limits
from fewbits.utils.files import read_text
from fewbits.workflows.corpus import Samples
from fewbits.workflows.pictures import Picture, held_out, spread

# Each asks for a long reply, since only the reply's tokens are measured.
_QUESTIONS = (
    "Describe this image in detail.",
    "What is in this picture? Mention any text that you can read.",
    "Explain what this image shows, and what it might be used for.",
    "Describe the colors, shapes and layout of this image.",
)
# Of the options that count tokens, so many give one image: for a language model, and for another.
_TOKENS_AN_IMAGE = 512, 64
# Calibration holds every patch's activations at once, so a tower with many gets fewer images.
_PATCHES_A_TOKEN = 4
# Tiles multiply the tower's work, and one tile each of many images shows it more variety.
_TILING = "do_image_splitting", "do_pan_and_scan", "crop_to_patches"
# A processor that keeps an image's own size gets it within this box, which has 1,600 patches of 16.
_LARGEST = 640, 640
_CAPTION_TOKENS = 256


class ImageInputs:
    """The images of a command. The constructor reads each one that will be used.

    For a model that takes no text, only each question's `prompt` applies, and is a whole batch.
    """

    def __init__(self, source: str, skeleton: Any, samples: Samples) -> None:
        self._skeleton, self._is_causal = skeleton, is_causal(skeleton)
        given, wanted = samples.calibration_images, samples.evaluation_images
        self.calibration: list[Question] = []
        self.evaluation: list[Question] = []
        self.is_held_out = not (wanted or isinstance(samples.evaluation, Path))
        if not (given or wanted):
            return
        self._processor = self._load(source, (given or wanted)[0].path)
        each = _TOKENS_AN_IMAGE[not self._is_causal]
        most = max(2, samples.max_tokens // each)
        wanted = held_out(given, most) if self.is_held_out else spread(wanted, most)
        # The model's own replies show what it lost, and a caption is not one of those.
        measured = self._read([picture._replace(caption=None) for picture in wanted])
        tokens = samples.calibration_tokens or samples.effort.tokens[1]
        paths = {picture.path for picture in wanted}
        rest = [picture for picture in given if picture.path not in paths]
        found = self._read(spread(rest, max(2, tokens // each)))
        unseen = [question for key, (_, question) in found.items() if key not in measured]
        if len(unseen) < len(found) and not (unseen and self.is_held_out):
            key = next(key for key in found if key in measured)
            raise InputError(
                f"the calibration image {found[key][0]} is the evaluation image "
                f"{measured[key][0]}, which would flatter the result; remove one of them"
            )
        self.evaluation = [question for _, question in measured.values()]
        fitting = len(unseen) * _PATCHES_A_TOKEN * tokens // max(1, self.patches(unseen))
        self.calibration = spread(unseen, max(2, fitting))

    def patches(self, questions: list[Question]) -> int:
        """Returns the rows that a language model's tower multiplies for these images."""
        if not (questions and self._is_causal):
            return 0
        config = self._skeleton.config.vision_config
        size = getattr(config, "patch_size", None)
        values = 3 * (size if isinstance(size, int) else 16) ** 2
        values *= getattr(config, "temporal_patch_size", 1)
        return sum(question.prompt["pixel_values"].numel() for question in questions) // values

    def _load(self, source: str, example: Path) -> Any:
        try:
            processor = load_processor(source)
        except InputError as error:
            raise InputError(f"{example} is an image, but {error}") from None
        if not self._is_causal and hasattr(processor, "tokenizer"):
            raise InputError(
                f"{source} takes text with its images but writes none, so fewbits cannot ask it "
                "about them; give a .safetensors file of its inputs"
            )
        return processor

    def _read(self, pictures: list[Picture]) -> dict[bytes, tuple[Path, Question]]:
        """Returns each distinct image's path and question, by a digest of its pixels."""
        found = {}
        for (path, caption), question in zip(pictures, cycle(_QUESTIONS)):
            image = read_image(path)
            try:
                prompt = self._prompt(image, _QUESTIONS[0] if caption else question)
            except ValueError as error:
                raise InputError(f"the model cannot take {path}: {error}") from None
            asked = Question(prompt, self._caption(caption, prompt))
            found[hashlib.sha256(image.tobytes()).digest()] = path, asked
        return found

    def _prompt(self, image: Image.Image, question: str) -> dict[str, torch.Tensor]:
        processor = self._processor
        if not self._is_causal:
            return dict(processor(images=[image], return_tensors="pt"))
        text = f"{getattr(processor, 'image_token', '')}{question}\n"
        if processor.chat_template:
            parts = [{"type": "image"}, {"type": "text", "text": question}]
            turn = {"role": "user", "content": parts}
            text = processor.apply_chat_template([turn], add_generation_prompt=True)
        options = {name: False for name in _TILING if hasattr(processor.image_processor, name)}
        if (start := processor.tokenizer.bos_token) and text.startswith(start):
            options["add_special_tokens"] = False
        sizes = [image]
        if max(image.size) > max(_LARGEST):
            sizes.append(ImageOps.contain(image, _LARGEST))
        prompts = (processor(text=text, images=[x], return_tensors="pt", **options) for x in sizes)
        prompt = dict(min(prompts, key=lambda each: each["input_ids"].numel()))
        if "pixel_values" not in prompt:
            raise InputError("its processor gives no pixel_values")
        if self._room(prompt) < 2:
            raise InputError("its tokens leave no room for a reply in the model's context")
        return prompt

    def _room(self, prompt: Mapping[str, torch.Tensor]) -> int:
        longest = longest_context(self._skeleton)
        return longest - prompt["input_ids"].shape[1] if longest else REPLY_TOKENS

    def _caption(self, file: Path | None, prompt: dict[str, torch.Tensor]) -> torch.Tensor | None:
        text = read_text(file, limits.TEXT_CHARACTERS).strip() if file and self._is_causal else ""
        if not text:
            return None
        # A caption may mention the placeholder of an image, which must stay plain text.
        ids = self._processor.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return torch.tensor(ids[: min(_CAPTION_TOKENS, self._room(prompt))])
