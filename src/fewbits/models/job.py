"""The main job: load a language model, quantize it, save it, and measure what changed."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fewbits.kernels.backends import cpu_backend
from fewbits.models import folders, replies
from fewbits.models.calibration import Track
from fewbits.models.conversion import check_values, quantize_model
from fewbits.models.evaluation import Report, evaluate
from fewbits.models.fusion import describe_path
from fewbits.models.inventory import Packed, Wide, inventory
from fewbits.models.plan import check_recipe
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.devices import as_device

QUESTION = "What is a tensor?"
_OPENING = "The best way to learn a language is"  # for a model that continues text
_REPLY_TOKENS = 24
_TIMED_PROMPT_TOKENS = 256
_USUAL_CONTEXT = 512
_CALIBRATION_TOKENS = 4096  # of a file; the search gains nothing from more
_SAMPLED_SEQUENCES, _SAMPLED_TOKENS = 32, 32


@dataclass(frozen=True)
class Run:
    """What one model wrote, and how fast."""

    text: str
    tokens_per_second: float | None
    prompt_tokens_per_second: float


@dataclass(frozen=True)
class Outcome:
    source: str
    folder: Path
    recipe: Recipe  # with "auto" and the defaults settled
    method: str
    packed: list[Packed]
    wide: list[Wide]
    original_bytes: int  # of the parameters, in the dtype that they came in
    bytes: int  # of the saved weight files
    report: Report
    prompt: str
    before: Run
    after: Run
    path: str  # fused or general
    threads: int

    @property
    def bits_per_weight(self) -> float:
        entries: list[Packed | Wide] = [*self.packed, *self.wide]
        return 8 * self.bytes / sum(entry.elements for entry in entries)


class Job:
    """Making one checks all that can be checked without the weights."""

    def __init__(
        self,
        source: str,
        recipe: Recipe,
        method: str,
        text: str,
        calibration: str | None,
        context: int | None,
        max_tokens: int,
        device: str,
    ) -> None:
        self.source, self.recipe, self.method = source, recipe, method
        self.device = as_device(device)
        if self.device.type == "meta":
            raise ValueError("the meta device holds no values; use cpu")
        cpu_backend()  # checks FEWBITS_ISA
        config = folders.load_config(source)
        if folders.is_quantized(config):
            raise ValueError(f"{source} is already quantized; start from the original model")
        replies.require_language_model(config, source)
        check_recipe(folders.skeleton(config), recipe)
        longest = replies.longest_context(config)
        self.context = context or min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
        if longest and self.context > longest:
            raise ValueError(f"{source} takes {longest} tokens at once; lower --context")

        self.tokenizer = folders.load_tokenizer(source)
        self.prompt = QUESTION if self.tokenizer.chat_template else _OPENING
        self.prompt_ids = replies.prompt_ids(self.tokenizer, self.prompt, config)
        self.text = self._tokens(text, max_tokens)
        self.calibration = calibration and self._tokens(calibration, _CALIBRATION_TOKENS)

    def _tokens(self, text: str, limit: int) -> list[int]:
        ids: list[int] = self.tokenizer(text, verbose=False)["input_ids"][:limit]
        if len(ids) < 2:
            raise ValueError(f"the text {text.strip()[:40]!r} is too short; give a longer one")
        return ids

    def run(self, folder: Path, overwrite: bool, track: Track) -> Outcome:
        original, original_bytes = folders.load_original(self.source, self.device)
        check_values(original)
        # The copy shares the parameters, which quantizing replaces but never changes.
        model = copy.deepcopy(original, {id(p): p for p in original.parameters()})
        calibration = self._calibration_batches(original, track)
        quantize_model(model, self.recipe, self.method, calibration, track=track)
        folders.save_model(model, folder, tokenizer=self.tokenizer, overwrite=overwrite)
        report = evaluate(model, original, self.text, context=self.context, track=track)
        before, after = (self._try(each) for each in track([original, model], "Timing"))
        return Outcome(
            self.source,
            folder,
            model.config.quantization_config._as_recipe(),
            self.method,
            *inventory(model),
            original_bytes,
            sum(file.stat().st_size for file in folder.glob("*.safetensors")),
            report,
            self.prompt,
            before,
            after,
            describe_path(model),
            torch.get_num_threads(),
        )

    def _calibration_batches(self, original: Any, track: Track) -> list[object] | None:
        formats = self.recipe.weights, *self.recipe.overrides.values()
        if self.method == "nearest" or not any(format and format.is_scaled for format in formats):
            return None
        if self.calibration:
            return [*torch.tensor(self.calibration).split(self.context)]
        start = self.tokenizer("\n")["input_ids"] or self.prompt_ids[:1]
        length = min(_SAMPLED_TOKENS, replies.longest_context(original.config) or _SAMPLED_TOKENS)
        sampled = replies.sample_text(
            original, start, _SAMPLED_SEQUENCES, length - len(start), track
        )
        return [{"input_ids": batch} for batch in sampled.split(8)]

    def _try(self, model: Any) -> Run:
        reply = replies.reply(model, self.tokenizer, self.prompt_ids, _REPLY_TOKENS)
        prompt = self.text[: min(_TIMED_PROMPT_TOKENS, self.context - 1)]
        return Run(reply.text, reply.tokens_per_second, replies.reading_speed(model, prompt))
