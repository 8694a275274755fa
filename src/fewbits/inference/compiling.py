"""Turns a loaded model into plain data, which then runs without torch or transformers."""

import math
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from fewbits.errors import InputError
from fewbits.execution.batches import is_assistant, longest_context
from fewbits.inference.adapter import describe_path
from fewbits.inference.fusion.coverage import FUSED
from fewbits.inference.runners import MTP, as_draft, graph_runner, has_own_memory
from fewbits.inference.settings import read_settings
from fewbits.inference.turns import turn_ends
from fewbits.runtime.cached.model import CompiledModel, NotCacheableError
from fewbits.runtime.prediction import PredictingRunner
from fewbits.runtime.runner import GraphRunner
from fewbits.runtime.steps import Host, Step
from fewbits.runtime.text.chat_template import TRIAL_TOOL, ChatTemplate
from fewbits.runtime.text.detokenizer import cleans_up
from fewbits.runtime.text.tokenizer import PlainTokenizer, TokenizerData

# A tokenizer's class may replace one of these with code that `PlainTokenizer` does not have.
_METHODS = (
    "__call__", "encode", "_encode_plus", "decode", "_decode", "convert_ids_to_tokens",
    "apply_chat_template", "get_chat_template",
)  # fmt: skip
_TRIAL_TEXT = " It's 12.5 , naïve\n\n\t中文 😀 <b> "
_TRIAL_TURNS: list[dict[str, Any]] = [
    {"role": "user", "content": _TRIAL_TEXT},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "So."},
    {"role": "user", "content": "Why?"},
]


def compile_model(model: Any, tokenizer: Any, draft: Any) -> CompiledModel:
    """Raises `NotCacheableError` if anything needs torch.

    draft: a model or a name. The result for one name serves all of them.
    """
    draft = as_draft(draft, model.eval())
    head = draft if is_assistant(draft) else None if has_own_memory(draft) else MTP
    runner, smaller = _on_core(graph_runner(model, head), "it"), None
    if predictor := runner.predictor if isinstance(runner, PredictingRunner) else None:
        _require_kernels(predictor.steps + predictor.whole.steps, "its draft")
    elif draft == MTP:
        raise NotCacheableError("its prediction head has no kernels")
    elif has_own_memory(draft):
        graph = _on_core(graph_runner(draft.eval()), "its draft").graph
        smaller = graph, longest_context(draft) or math.inf
    settings = read_settings(model, turn_ends(tokenizer, model.generation_config))
    if settings.processor:
        raise NotCacheableError("its generation config needs transformers' logits processors")
    # A vision tower has steps of its own, which may not be fused.
    has_tower = hasattr(model.config, "vision_config")
    facts = longest_context(model.config), has_tower, describe_path(model) if has_tower else FUSED
    return CompiledModel(
        runner.graph, predictor, smaller, settings, tokenizer_data(tokenizer), *facts
    )


def _on_core(runner: GraphRunner | None, what: str) -> GraphRunner:
    if not (runner and runner.is_on_core):
        raise NotCacheableError(f"{what} runs in torch")
    _require_kernels(runner.graph.body + runner.graph.head, what)
    return runner


def _require_kernels(steps: list[Step], what: str) -> None:
    for step in steps:
        if isinstance(step, Host):
            raise NotCacheableError(f"a module of {what} runs in torch: {step.module.reason}")


def tokenizer_data(tokenizer: Any) -> TokenizerData | None:
    """Returns None unless a `PlainTokenizer` would give the same tokens and text."""
    kinds = type(tokenizer), PreTrainedTokenizerFast
    if any(len({getattr(kind, name, None) for kind in kinds}) > 1 for name in _METHODS):
        return None
    data = TokenizerData(
        np.frombuffer(tokenizer.backend_tokenizer.to_str().encode(), np.uint8),
        tokenizer.split_special_tokens,
        tokenizer.chat_template,
        getattr(tokenizer, "response_template", None),
        tokenizer.special_tokens_map,
        (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id),
    )
    # A release of transformers may change what it gives a template.
    agrees = not cleans_up(tokenizer) and _trials(PlainTokenizer(data)) == _trials(tokenizer)
    return data if agrees else None


def _trials(tokenizer: Any) -> list[object]:
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
    ids = tokenizer.encode(_TRIAL_TEXT.join(["", *sorted(added.values())[:8], ""]), verbose=False)
    found = [added, ids, tokenizer.decode(ids, skip_special_tokens=True)]
    template = ChatTemplate(tokenizer)
    for turns, tools in (_TRIAL_TURNS, None), (_TRIAL_TURNS[:1], [TRIAL_TOOL]):
        try:
            found.append(template.ids(turns, tools))
        except InputError:
            found.append(None)
    return found
