"""What `fewbits quantize` found out about one model that it saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fewbits.evaluation.accuracy import Accuracy
from fewbits.evaluation.report import Report
from fewbits.evaluation.size_breakdown import Packed, Wide
from fewbits.evaluation.throughput import TimedRun
from fewbits.inference.kv_cache import CacheFormats
from fewbits.models.export.target import Kept
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.distillation import Distilled
from fewbits.workflows.source_model import SourceModel


@dataclass(frozen=True)
class Outcome:
    source_model: SourceModel
    output: Path
    kind: str  # the kind of file
    size: str  # as --size names it, or else empty
    recipe_file: Path | None
    recipe: Recipe  # with "auto" and the defaults settled
    method: str  # gptq, if autoround found nothing to learn
    calibration_tokens: int  # those that the rounding or the budget used
    distilled: Distilled | None
    packed: list[Packed]
    wide: list[Wide]
    original_bytes: int  # the original's parameters, as they were stored
    bytes: int  # the saved weight files
    report: Report
    prompt: str | None  # what a language model was asked
    after: TimedRun
    path: str  # fused or general
    is_streamed: bool
    threads: int
    at_8_bits: list[str]  # the modules that keep 8 bits because the inputs never ran them
    carried: list[str]  # the checkpoint's tensors that were saved, but that change no output
    kept: Sequence[Kept]  # the tensors that were copied from the file of --like
    has_runtime_arithmetic: bool  # whether the kind of file chose the compute types
    cache_formats: CacheFormats | None
    before: Mapping[str, TimedRun] = field(default_factory=dict)  # by the original's dtype
    untimed: str | None = None  # why the original was not timed
    tasks: Sequence[Accuracy] = ()
    task_failure: BaseException | None = None  # what stopped the tasks, after the model was saved

    @property
    def bits_per_weight(self) -> float:
        entries: list[Packed | Wide] = [*self.packed, *self.wide]
        return 8 * self.bytes / sum(entry.elements for entry in entries)
