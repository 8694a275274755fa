"""The model that a command starts from, and the data that calibrates and evaluates it."""

import warnings
from itertools import chain
from typing import Any

from fewbits.checkpoints.companions import companion_files
from fewbits.checkpoints.headers import list_files
from fewbits.checkpoints.sources import weight_files
from fewbits.errors import InputError
from fewbits.evaluation.loss import gives_probabilities
from fewbits.evaluation.size_breakdown import element_count
from fewbits.evaluation.throughput import ThroughputTest
from fewbits.execution.batches import chunks, token_count
from fewbits.execution.float_model import FloatModel
from fewbits.execution.multimodal import by_kind
from fewbits.execution.run_context import RunContext, digest
from fewbits.kernels.backends import cpu_backend, why_no_triton
from fewbits.models import load
from fewbits.models.hf_quantizer import attach
from fewbits.models.streaming import StreamedFloatModel
from fewbits.modules.meta_model import skeleton_like
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.choices import FEEDBACK_METHODS
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.apply import apply_recipe
from fewbits.quantization.chat_windows import with_chat_turns
from fewbits.quantization.distillation import DistillationData, Distilled
from fewbits.quantization.image_replies import REPLY_TOKENS, Question, answered
from fewbits.quantization.self_calibration import self_calibration_batches
from fewbits.quantization.sensitivity import SENSITIVITY_IMAGES
from fewbits.quantization.statistics import Calibration
from fewbits.quantization.unmeasured import unrun_weights
from fewbits.tensors.core.devices import as_device
from fewbits.utils.versions import RELEASE
from fewbits.workflows.calibration_plan import CalibrationPlan, Workload
from fewbits.workflows.corpus import Corpus, Samples
from fewbits.workflows.image_inputs import ImageInputs
from fewbits.workflows.model_inputs import ModelInputs
from fewbits.workflows.quantizing_cost import is_large


class SourceModel:
    """A float model on disk or on the hub. The constructor checks it without reading weights.

    method: None chooses the best method that the samples allow.
    stream: None streams the model if it is large.
    """

    def __init__(
        self, source: str, samples: Samples, method: str | None, device: str, stream: bool | None
    ) -> None:
        self.source, self.device = source, as_device(device)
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
        inputs = ModelInputs(source, self.skeleton, samples.context)
        self.is_causal, self.tokenizer = inputs.is_causal, inputs.tokenizer
        self.context, self.takes_pairs = inputs.context, bool(inputs.cross_encoder)
        is_given = samples.calibration is not None or bool(samples.calibration_images)
        self.has_own_calibration = is_given
        can_calibrate = self.is_causal or self.takes_pairs or is_given
        method = method or (samples.effort.method if can_calibrate else "search")
        if method in FEEDBACK_METHODS and not can_calibrate:
            raise InputError(
                f"{method} needs sample inputs, and {source} cannot write its own; "
                "pass --calibration, or --method search"
            )
        if samples.distills and not can_calibrate:
            raise InputError(
                f"distillation needs sample inputs, and {source} cannot write its own; "
                "pass --calibration, or --no-distill"
            )
        is_written = samples.calibration is None and self.is_causal
        most = samples.calibration_tokens
        self.plan = CalibrationPlan(samples.effort, method, samples.distills, is_written, most)
        evaluation = inputs.evaluation(samples.evaluation, samples.is_built_in, samples.max_tokens)
        (self.batches, self.task), self.has_built_in_text = evaluation, samples.is_built_in
        self.images, given = ImageInputs(source, self.skeleton, samples), samples.calibration
        if samples.calibration_images and not inputs.takes_text and isinstance(given, Corpus):
            message = f"{source} takes no text, so the text in {given.path} is left out"
            warnings.warn(message, stacklevel=2)
            given = None
        self._calibration_batches = inputs.calibration(given, self.plan.wanted_tokens())
        # A language model's images await its replies. Any other model's are batches as they are.
        self._questions = self.images.calibration * self.is_causal
        self._evaluation_questions = self.images.evaluation * self.is_causal
        if not self.is_causal:
            self._calibration_batches += _prompts(self.images.calibration)
            self.batches += _prompts(self.images.evaluation)
        if self.is_causal and isinstance(samples.calibration, str | Corpus):
            self._calibration_batches = with_chat_turns(self._calibration_batches, self.tokenizer)
        if samples.distills and self._calibration_batches and not self._questions:
            DistillationData.of(self._calibration_batches)  # This raises if they are too few.
        self._stream = stream if stream is not None else is_large(self.skeleton)

    @property
    def method(self) -> str:
        return self.plan.method

    def _written_tokens(self, for_budget: bool) -> int:
        """Returns how much calibration text the model is to write."""
        given = sum(map(token_count, self._calibration_batches))
        wanted = self.plan.wanted_tokens(for_budget) if self.is_causal else 0
        if given and self._questions:  # The text beside images may be no more than a README.
            return max(0, min(wanted, self.plan.effort.paired_tokens) - given)
        return 0 if given else wanted

    def workload(
        self, recipe: Recipe, has_budget: bool, calibrates: bool
    ) -> tuple[Workload, Workload, float]:
        """Returns the tokens of each stage of `quantize`, its patches, and those of one image."""
        written = self._written_tokens(has_budget) * calibrates
        given = sum(map(token_count, self._calibration_batches)) * calibrates
        of_text = self.plan.of_text(has_budget, written, given, sum(map(token_count, self.batches)))
        shown, measured = self._questions * calibrates, self._evaluation_questions
        asked = [question for question in shown + measured if question.caption is None]
        of_images = asked, shown, shown, shown[:SENSITIVITY_IMAGES], shown, measured
        tokens = (
            count + sum(token_count(question.prompt) + REPLY_TOKENS for question in questions)
            for count, questions in zip(of_text, of_images, strict=True)
        )
        patches = map(self.images.patches, of_images)
        return (
            self.plan.in_use(Workload._make(tokens), recipe, has_budget),
            self.plan.in_use(Workload._make(patches), recipe, has_budget),
            self.images.patches(shown + measured) / (len(shown + measured) or 1),
        )

    @property
    def has_kernels(self) -> bool:
        """Whether the device runs the C++ or the Triton kernels, and not plain torch."""
        return self.device.type == "cpu" or not why_no_triton(self.device)

    @property
    def has_kl(self) -> bool:
        """Whether there are inputs, and a head that makes probabilities of them."""
        has_head = self.skeleton.base_model is not self.skeleton
        return bool(self.batches) and has_head and gives_probabilities(self.skeleton)

    def never_run(self, original: FloatModel) -> list[ParameterRef]:
        """Returns the weights that the calibration or the evaluation inputs do not run."""
        calibration = self._calibration_batches + _prompts(self._questions)
        evaluation = self.batches + _prompts(self._evaluation_questions)
        return unrun_weights(original, calibration, evaluation)

    def evaluation(self, original: FloatModel, run_context: RunContext) -> list[object]:
        """Returns `batches`, followed by a language model's exchanges about the images."""
        return self.batches + answered(self._evaluation_questions, original, run_context)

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
        return round(element_count(self.skeleton) * itemsize)

    def calibration(
        self, original: FloatModel, run_context: RunContext, for_budget: bool = False
    ) -> tuple[Calibration | None, DistillationData | None]:
        """Returns the user's calibration data, or else text that a language model writes itself.

        It is divided between rounding and distillation. Any other model may have no data.
        """
        batches = self._calibration_batches
        if tokens := self._written_tokens(for_budget):
            written = self_calibration_batches(original, self.tokenizer, run_context, tokens)
            batches = batches + written
        batches = batches + answered(self._questions, original, run_context)
        distillation = DistillationData.of(batches) if self.plan.distills else None
        if distillation:
            training = distillation.training
            text, images = by_kind(training) if self._questions else (training, [])
            batches = [*chain(*chunks(text, self.plan.rounding_tokens(for_budget))[:1]), *images]
        given = original, batches, run_context, self.plan.effort
        return Calibration(*given) if batches else None, distillation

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
            model, original, recipe, self.method, calibration, run_context, distillation
        )
        attach(model, applied.recipe, applied.method, self.device)
        return model, applied.distilled

    def throughput_test(self) -> ThroughputTest:
        return ThroughputTest(
            self.batches, self.tokenizer if self.is_causal else None, self.config, self.context
        )

    def decode(self, ids: Any) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _prompts(questions: list[Question]) -> list[object]:
    return [question.prompt for question in questions]
