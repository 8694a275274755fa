"""The model that a command starts from, and the data that calibrates and evaluates it."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewbits.checkpoints.companions import companion_files
from fewbits.checkpoints.headers import list_files
from fewbits.checkpoints.native import load_tensors
from fewbits.checkpoints.sources import weight_files
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.errors import InputError
from fewbits.evaluation.pooling import gives_embeddings, pooling_of
from fewbits.evaluation.throughput import ThroughputTest
from fewbits.execution.batches import (
    check_inputs,
    chunks,
    is_causal,
    longest_context,
    token_count,
    windows,
)
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, digest
from fewbits.inference.chat import chat_text
from fewbits.io import load
from fewbits.io.hf_quantizer import attach
from fewbits.io.streaming import StreamedFloatModel
from fewbits.kernels.backends import cpu_backend
from fewbits.modules.meta_model import skeleton_like
from fewbits.numeric.choices import EFFORTS, Effort
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.apply import apply_recipe
from fewbits.quantization.chat_windows import with_chat_turns
from fewbits.quantization.distillation import DistillationData, Distilled
from fewbits.quantization.self_calibration import self_calibration_batches
from fewbits.quantization.statistics import Calibration
from fewbits.tensors.core.devices import as_device
from fewbits.utils.limits import physical_memory
from fewbits.utils.versions import RELEASE
from fewbits.workflows.corpus import Corpus
from fewbits.workflows.duration import Workload

_DEFAULT_CONTEXT = 512
_STREAMING_THRESHOLD = 2 * 10**9  # bytes of the original in float32
# The scale search gains nothing from more tokens than these: of a file, and of self-calibration.
_SEARCH_TOKENS = 4096, 1024
_EXAMPLES_AT_ONCE = 4
# No token is assumed to be longer, so that only the start of a large file is tokenized.
_CHARACTERS_A_TOKEN = 32
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")

SampleSource = str | Corpus | Path | None  # A path is a safetensors file of the model's inputs.


@dataclass(frozen=True)
class Samples:
    """What the user gave to calibrate and to evaluate on."""

    evaluation: SampleSource
    is_built_in: bool  # whether `evaluation` is fewbits' own text, which not every model takes
    calibration: SampleSource
    context: int | None
    max_tokens: int
    calibration_tokens: int | None
    effort: Effort = EFFORTS["normal"]
    distills: bool = False


class SourceModel:
    """A float model on disk or on the hub. The constructor checks it without reading weights.

    method: None chooses the best method that the samples allow.
    stream: None streams the model if it is large.
    """

    def __init__(
        self, source: str, samples: Samples, method: str | None, device: str, stream: bool | None
    ) -> None:
        self.source, self._samples, self.device = source, samples, as_device(device)
        if self.device.type == "meta":
            raise InputError("the meta device holds no values; use cpu")
        cpu_backend()  # This raises if FEWBITS_ISA names an unknown instruction set.
        self.config = load.load_config(source)
        if load.is_quantized(self.config):
            raise InputError(
                f"{source} is already quantized; start from the original model, or use convert"
            )
        companion_files(source)  # A download that is to fail should fail before the work.
        self.skeleton = load.load_skeleton(source, self.config)
        self.is_causal = is_causal(self.skeleton)
        self._takes_text = self.skeleton.main_input_name == "input_ids"
        self.tokenizer = load_tokenizer(source) if self._takes_text else None

        longest = longest_context(self.config) if self._takes_text else None
        self.context = samples.context or min(_DEFAULT_CONTEXT, longest or _DEFAULT_CONTEXT)
        if longest and self.context > longest:
            raise InputError(f"{source} takes {longest} tokens at once; lower --context")
        can_calibrate = self.is_causal or samples.calibration is not None
        self.method = method or (samples.effort.method if can_calibrate else "search")
        if self.method == "gptq" and not can_calibrate:
            raise InputError(
                f"gptq needs sample inputs, and {source} cannot write its own; "
                "pass --calibration, or --method search"
            )
        self.distills = samples.distills
        if self.distills and not can_calibrate:
            raise InputError(
                f"distillation needs sample inputs, and {source} cannot write its own; "
                "pass --calibration, or --no-distill"
            )
        has_inputs = self._takes_text or not samples.is_built_in
        self.batches = self._read(samples.evaluation, samples.max_tokens) if has_inputs else []
        self.sentences: list[object] = []
        if gives_embeddings(self.skeleton):
            pooling_of(self.skeleton)  # A config that is to be refused should be before the work.
            if self.batches and isinstance(samples.evaluation, str | Corpus):
                self.sentences = self._read_sentences(samples.evaluation, samples.max_tokens)
        self._calibration_batches = self._read(samples.calibration, self._wanted_tokens())
        if self.is_causal and isinstance(samples.calibration, str | Corpus):
            self._calibration_batches = with_chat_turns(self._calibration_batches, self.tokenizer)
        if self.distills and self._calibration_batches:
            DistillationData.of(self._calibration_batches)  # This raises if they are too few.
        float32_bytes = 4 * self.skeleton.num_parameters()
        is_large = float32_bytes > min(_STREAMING_THRESHOLD, physical_memory() // 4)
        self._stream = stream if stream is not None else is_large

    def _rounding_tokens(self, for_budget: bool = False) -> int:
        samples = self._samples
        is_written = samples.calibration is None
        needs_many = self.method == "gptq" or (for_budget and is_written)
        usual = (samples.effort.tokens if needs_many else _SEARCH_TOKENS)[is_written]
        given = samples.calibration_tokens
        return min(usual, given or usual) if self.distills else given or usual

    def _wanted_tokens(self, for_budget: bool = False) -> int:
        if self.distills:
            return self._samples.calibration_tokens or self._samples.effort.distillation_tokens
        return self._rounding_tokens(for_budget)

    def workload(self, recipe: Recipe, has_budget: bool) -> Workload:
        """Returns the number of tokens that each stage of `quantize` will take."""
        calibrates = has_budget or self.distills or self.method != "nearest"
        written = self._wanted_tokens(has_budget) if self.is_causal and calibrates else 0
        given = sum(map(token_count, self._calibration_batches))
        rounding = min(given or written, self._rounding_tokens(has_budget))
        formats = recipe.weights, recipe.embeddings, *recipe.overrides.values()
        has_trellis = any(format and format.has_trellis for format in formats)
        return Workload(
            written=0 if given else written,
            by_gptq=rounding if self.method == "gptq" else 0,
            by_search=rounding if self.method == "search" else 0,
            weighed=rounding if has_budget or (has_trellis and self.method == "gptq") else 0,
            distilled=given or written if self.distills else 0,
            evaluated=sum(map(token_count, self.batches)),
        )

    def _read(self, given: SampleSource, limit: int) -> list[object]:
        """Turns text or a file of tensors into batches of at most `limit` tokens in all."""
        if given is None:
            return []
        if isinstance(given, Path):
            return self._read_tensors(given)
        if self.tokenizer is None:
            raise InputError(
                f"{self.source} takes {self.skeleton.main_input_name}, not text; "
                "give a .safetensors file that holds them"
            )
        text, start = self._start_of(given, limit), self.tokenizer.bos_token
        # A chat template may have written the start token already.
        has_start = isinstance(given, Corpus) and start and text.startswith(start)
        adds_start = self.is_causal and not has_start
        ids = self.tokenizer(text, add_special_tokens=adds_start, verbose=False)["input_ids"]
        if len(ids) < 2:
            raise InputError(f"the text {text.strip()[:40]!r} is too short; give a longer one")
        if self.is_causal:
            return windows(torch.tensor(ids[:limit]), self.context)
        # An encoder expects its special tokens around each window.
        options = {
            "truncation": True,
            "max_length": self.context,
            "return_overflowing_tokens": True,
        }
        pieces = self.tokenizer(text, **options)["input_ids"][: -(-limit // self.context)]
        return [torch.tensor([piece]) for piece in pieces]

    def _start_of(self, given: str | Corpus, tokens: int) -> str:
        """Returns enough of the text for this many tokens."""
        characters = _CHARACTERS_A_TOKEN * tokens
        if isinstance(given, Corpus):
            given = given.text(characters, partial(chat_text, self.tokenizer))
        return given[:characters]

    def _read_sentences(self, text: str | Corpus, limit: int) -> list[object]:
        """Returns a batch for each of the text's first sentences, up to about `limit` tokens."""
        assert self.tokenizer is not None
        batches: list[object] = []
        for sentence in map(str.strip, _SENTENCE_END.split(self._start_of(text, limit))):
            if sentence and limit > 0:
                ids = self.tokenizer(sentence, truncation=True, max_length=self.context).input_ids
                batches += [torch.tensor([ids])] if ids else []
                limit -= len(ids)
        return batches

    def _read_tensors(self, path: Path) -> list[object]:
        tensors, main = load_tensors(path), self.skeleton.main_input_name
        if main not in tensors:
            raise InputError(f"{path} has no tensor {main!r}, which {self.source} takes")
        if len({values.shape[:1] for values in tensors.values()}) > 1 or tensors[main].ndim < 2:
            raise InputError(f"each tensor of {path} must have one entry for each example, first")
        if not tensors[main].numel() or not all(t.isfinite().all() for t in tensors.values()):
            raise InputError(f"{path} is empty, or holds NaN or infinity")
        pieces = zip(*(values.split(_EXAMPLES_AT_ONCE) for values in tensors.values()), strict=True)
        batches: list[object] = [dict(zip(tensors, piece, strict=True)) for piece in pieces]
        check_inputs(self.skeleton, batches)
        return batches

    def open(self) -> FloatModel:
        """Reads the weights. Afterwards `skeleton` has the ties that they really have."""
        if self._stream:
            original: FloatModel = StreamedFloatModel(self.source, self.config, self.device)
        else:
            original = FloatModel(load.load_original(self.source, self.config, self.device))
        original.check_values()
        self.skeleton = skeleton_like(original.model)
        return original

    def identity(self) -> str:
        """Returns a digest that changes with the model, so that stale work is never resumed."""
        files = weight_files(self.source)
        stamps = [(f.resolve().name, f.stat().st_size, f.stat().st_mtime_ns) for f in files]
        return digest(stamps, self.config.to_json_string(), self.device.type, RELEASE)

    def stored_bytes(self) -> int:
        """Returns the parameters' size in their stored dtypes, counting a tied tensor once."""
        stored = [
            t for t in list_files(weight_files(self.source), {}).tensors if "float" in t.storage
        ]
        itemsize = sum(t.bytes for t in stored) / sum(t.elements for t in stored)
        return round(int(self.skeleton.num_parameters()) * itemsize)

    def calibration(
        self, original: FloatModel, run_context: RunContext, for_budget: bool = False
    ) -> tuple[Calibration | None, DistillationData | None]:
        """Returns the user's calibration data, or else text that a language model writes itself.

        It is divided between rounding and distillation. Any other model may have no data.
        """
        batches = self._calibration_batches
        if not batches and self.is_causal:
            tokens = self._wanted_tokens(for_budget)
            batches = self_calibration_batches(original, self.tokenizer, run_context, tokens)
        distillation = DistillationData.of(batches) if self.distills else None
        if distillation:
            batches = chunks(distillation.training, self._rounding_tokens(for_budget))[0]
        return Calibration(original, batches, run_context) if batches else None, distillation

    def quantized(
        self,
        original: FloatModel,
        recipe: Recipe,
        calibration: Calibration | None,
        run_context: RunContext,
        distillation: DistillationData | None = None,
    ) -> tuple[Any, Distilled | None]:
        """Returns a quantized copy of the original, ready to run and to save."""
        model = original.copy()
        applied = apply_recipe(
            model,
            original,
            recipe,
            self.method,
            calibration,
            run_context,
            distillation=distillation,
        )
        attach(model, applied.recipe, applied.method)
        return model, applied.distilled

    def throughput_test(self) -> ThroughputTest:
        return ThroughputTest(
            self.batches, self.tokenizer if self.is_causal else None, self.config, self.context
        )

    def decode(self, ids: Any) -> str:
        assert self.tokenizer is not None
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
