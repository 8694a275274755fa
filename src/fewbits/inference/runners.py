"""Chooses what runs a model and its draft."""

import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from fewbits.compat.model_internals import GENERATION_STEPS, global_hook_tables, hook_tables
from fewbits.errors import InputError, InputTypeError
from fewbits.execution.batches import is_assistant, is_causal, longest_context, require_standalone
from fewbits.inference.adapter import FusedBody, describe_path
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.graphs import graph_of
from fewbits.inference.fusion.mutation_guard import MutationGuard
from fewbits.inference.fusion.predictors import (
    RUNNING_HEADS,
    assistant_predictor,
    has_head,
    own_predictor,
)
from fewbits.inference.fusion.reader import NotCoveredError, Storage, Watched
from fewbits.inference.fusion.self_check import check_graph, classes_in
from fewbits.inference.fusion.vision import vision_of
from fewbits.inference.interpreter import Interpreter
from fewbits.inference.kv_cache import CacheHook, cache_format_of
from fewbits.inference.model_runners import ForwardRunner, vocabulary_of
from fewbits.inference.packed_attention import core_of
from fewbits.kernels.backends import TRITON, backend_for, cpu_backend
from fewbits.kernels.cpu import CpuBackend
from fewbits.numeric.choices import DRAFT_NAMES
from fewbits.runtime.draft_models import drafter_of
from fewbits.runtime.drafts import Drafter
from fewbits.runtime.prediction import PredictingRunner
from fewbits.runtime.runner import GraphRunner, Runner
from fewbits.runtime.store import Store

AUTO, LOOKUP, MTP = DRAFT_NAMES[:3]
# Models that share a tokenizer pad their vocabularies differently, by far less than this share.
_MOST_PADDING = 0.01


class _Described(NamedTuple):
    runner: GraphRunner | None
    coverage: Coverage | None
    guard: MutationGuard
    built_for: tuple[Any, ...]
    checked: object  # the classes that agreed with transformers
    # The runners with a prediction head: the model's own, or an assistant. None has no kernels.
    predicting: dict[Any, PredictingRunner | None]


_DESCRIBED: WeakKeyDictionary[Any, _Described] = WeakKeyDictionary()


def without_peft(model: Any) -> Any:
    """Returns the model inside PEFT's wrapper, if a LoRA is all that the wrapper adds."""
    config = getattr(model, "active_peft_config", None)
    is_lora = getattr(config, "peft_type", None) == "LORA"
    is_plain = is_lora and not getattr(config, "alora_invocation_tokens", None)
    return model.get_base_model() if is_plain and hasattr(model, "get_base_model") else model


def graph_runner(model: Any, draft: Any = None) -> GraphRunner | None:
    """Returns the runner of a decoder in the table. It lasts until the model changes.

    A float model has one only if it takes images.

    draft: as `as_draft` returns it. The runner of a prediction head runs that too.
    """
    model = without_peft(model)
    if (known := _described(model)) is None or not (known.runner and known.coverage):
        return None
    draft, plain = MTP if draft == AUTO else draft, known.runner
    if (draft == MTP or is_assistant(draft)) and plain.pass_time:
        if draft not in known.predicting:
            known.predicting[draft] = _predicting(model, draft, known.coverage, plain)
        return known.predicting[draft] or plain
    return plain


def describe_generation(model: Any) -> str:
    """Does as `describe_path`, but for the engine, whose steps run on other devices too."""
    if model.device.type != "cpu" and graph_runner(model):
        return f"the engine's steps on {model.device.type}"
    return describe_path(model)


def _predicting(
    model: Any, draft: Any, coverage: Coverage, plain: GraphRunner
) -> PredictingRunner | None:
    try:
        if draft != MTP:
            predictor = assistant_predictor(draft, coverage)
        elif has_head(model):
            predictor = own_predictor(model, coverage, plain.graph)
        else:
            return None
    except NotCoveredError as error:
        if draft != MTP:
            raise InputError(f"the draft cannot run: {error}") from None
        warnings.warn(f"the prediction head is not used: {error}", stacklevel=2)
        return None
    return PredictingRunner(plain.graph, plain.device, plain.alignment or 1, predictor)


def _described(model: Any) -> _Described | None:
    if (body := _decoder_in(model)) is None:
        return None
    built_for = (backend := cpu_backend()), id(body.config), cache_format_of(model)
    known = _DESCRIBED.get(model)
    if known and known.built_for == built_for and not known.guard.sees_a_change():
        return known
    is_float = "forward" not in vars(body)
    is_for_core = isinstance(backend, CpuBackend) and body.device.type == "cpu" and not is_float

    def covered(body: Any, watched: Watched) -> Coverage:
        architecture: Any = architecture_of(body)
        coverage = Coverage(body, architecture, Storage(is_for_core), watched, False)
        if not vision_of(model.config):
            coverage.require_packed()
        return coverage

    def described(model: Any, coverage: Coverage, format: Any = None) -> GraphRunner:
        graph = graph_of(model, coverage, format)
        if isinstance(backend, CpuBackend) and is_for_core:
            return GraphRunner(graph, core_of(backend))
        interpreter = _interpreter(body.device, body.dtype)
        return GraphRunner(graph, interpreter, interpreter.alignment(graph.body + graph.head))

    runner, coverage, watched, checked = None, None, Watched(), known and known.checked
    try:
        made = described(model, coverage := covered(body, watched), cache_format_of(model))
        if checked != (classes := classes_in(model)):
            check_graph(model, body, lambda x, inner: described(x, covered(inner, Watched())))
        runner, checked = made, classes
    except NotCoveredError as error:
        if coverage:  # Otherwise `describe_path` gives the reason.
            name = type(model).__name__
            warnings.warn(f"{error}, so {name} generates through transformers", stacklevel=3)
    guard = MutationGuard(model, body.config, watched)
    known = _DESCRIBED[model] = _Described(runner, coverage, guard, built_for, checked, {})
    return known


def _interpreter(device: torch.device, dtype: torch.dtype) -> Interpreter:
    if backend_for(torch.empty(0, device=device)).name != TRITON:
        return Interpreter(device, dtype)
    from fewbits.inference.gpu_engine import GpuInterpreter  # Triton is optional.

    return GpuInterpreter(device, dtype)


def _decoder_in(model: Any) -> Any:
    """Returns the fused body, unless something around it would act on a call that skips it."""
    is_stock = all(
        str(getattr(getattr(model, name, model), "__module__", "")).startswith("transformers.")
        for name in GENERATION_STEPS & {*dir(type(model))}
    )
    is_altered = any(global_hook_tables()) or torch.is_autocast_enabled("cpu")
    if is_altered or not (is_stock and is_causal(model)):
        return None
    body = model.get_decoder()
    forward = vars(body).get("forward")
    is_float = forward is None and vision_of(model.config)
    if not (architecture_of(body) and (is_float or isinstance(forward, FusedBody))):
        return None
    for module in _ancestors(model, body):
        is_replaced = module is not body and "forward" in vars(module)
        hooks = (hook for table in hook_tables(module) for hook in table.values())
        if is_replaced or not type(module).forward.__module__.startswith("transformers."):
            return None
        if not all(isinstance(hook, CacheHook) for hook in hooks):
            return None
    return body


def _ancestors(root: Any, module: Any) -> list[Any]:
    """Returns the modules from `module` up to `root`. The search goes only a few levels deep."""
    paths = [[root]]
    for path in paths:
        if path[0] is module:
            return path
        paths += ([child, *path] for child in path[0].children())
    return []


def as_draft(draft: Any, model: Any) -> Any:
    """Returns None, a draft's name or a model, after checking that it can draft for `model`."""
    require_standalone(model)
    if draft is None:
        return None
    if isinstance(draft, str):
        if (name := draft.strip().lower()) not in DRAFT_NAMES:
            raise InputError(
                f'a draft is a loaded model, "auto", "lookup", "mtp" or None, not {draft!r}'
            )
        if name == MTP and not has_head(without_peft(model)):
            raise InputError(
                "this model carries no whole prediction head that fewbits can run; it runs those "
                f"of {', '.join(x.removesuffix('_text') for x in RUNNING_HEADS)}"
            )
        return None if name == "none" else name
    if not is_causal(draft):
        raise InputTypeError(f"a {type(draft).__name__} continues no text, and so cannot draft")
    ours, theirs = vocabulary_of(model), vocabulary_of(draft)
    if abs(ours - theirs) > _MOST_PADDING * ours:
        raise InputError(
            f"the draft has {theirs} tokens and the model {ours}; they need the same tokenizer"
        )
    graph_runner(model, draft) if is_assistant(draft) else _draft_runner(draft)
    return draft


def has_own_memory(draft: Any) -> bool:
    return not (draft is None or isinstance(draft, str) or is_assistant(draft))


def _draft_runner(draft: Any) -> Runner:
    runner = graph_runner(draft)
    if found := runner if runner and runner.pass_time else ForwardRunner.of(draft):
        return found
    raise InputError(
        f"this {draft.config.model_type} model cannot take tokens back, and so cannot draft; "
        "quantize it first"
    )


def drafter_for(runner: Runner, store: Store, draft: Any, memory: float) -> Drafter | None:
    """draft: as `as_draft` returns it. A smaller model's keys and values get `memory` bytes."""
    is_used = isinstance(runner, PredictingRunner) or (runner.pass_time and has_own_memory(draft))
    if draft not in (None, AUTO, LOOKUP) and not is_used:
        reason = (
            "a prediction head needs its kernels, and no cache of the caller's"
            if runner.pass_time
            else "only a quantized decoder in the table, with no layer in torch, checks guesses"
        )
        warnings.warn(f"the draft is not used: {reason}", stacklevel=3)
    if draft is None or not runner.pass_time:
        return None
    smaller = None
    if has_own_memory(draft):
        smaller = _draft_runner(draft), longest_context(draft) or torch.inf
    return drafter_of(runner, store, smaller, memory)
