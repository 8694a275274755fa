"""`Engine`: the server's batching, for use from Python."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import torch
from transformers.utils.chat_template_utils import get_json_schema

from fewbits.errors import InputError, InputTypeError
from fewbits.execution.batches import longest_context
from fewbits.inference.chat import generates_text
from fewbits.inference.images import RecentPrompts
from fewbits.inference.model_runners import ForwardRunner, GenerateRunner
from fewbits.inference.runners import (
    AUTO,
    as_draft,
    drafter_for,
    graph_runner,
    has_own_memory,
    without_peft,
)
from fewbits.inference.settings import read_settings
from fewbits.inference.tool_calls import TemplateParser
from fewbits.inference.turns import turn_ends
from fewbits.runtime.chat import usable_context
from fewbits.runtime.chat_requests import ChatFormat, ChatRequest
from fewbits.runtime.draft_models import DRAFTS_SHARE
from fewbits.runtime.engine import EngineLoop, Limits
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Settings
from fewbits.runtime.runner import Runner
from fewbits.runtime.scheduler import Scheduler
from fewbits.runtime.store import Store
from fewbits.utils.limits import MAX_BATCH, MAX_QUEUE, memory_limit


def engine_for(
    model: Any, tokenizer: Any, draft: Any, limits: Limits, other_weights: int = 0
) -> EngineLoop:
    """other_weights: the bytes of other models, which the default cache memory leaves to them."""
    if not generates_text(model):
        raise InputTypeError(f"{type(model).__name__} is not a model that continues text")
    context, max_batch, max_queue, memory, pool = limits
    if max_batch < 1 or max_queue < 0:
        raise InputError("max_batch is at least 1, and max_queue at least 0")
    context = usable_context(longest_context(model.config), context)
    draft = as_draft(draft, model.eval())
    models = [model] if draft is None or isinstance(draft, str) else [model, draft.eval()]
    memory = _default_cache_memory(models, other_weights) if memory is None else memory
    for_draft = memory * DRAFTS_SHARE * has_own_memory(draft)

    @lru_cache(maxsize=1)
    def scheduler(fused: Runner | None) -> Scheduler:
        runner = fused or ForwardRunner.of(without_peft(model)) or GenerateRunner(model)
        store = Store(runner, memory - for_draft, True, pool)
        return Scheduler(runner, store, drafter_for(runner, store, draft, for_draft), max_batch)

    own = partial(read_settings, model, turn_ends(tokenizer, model.generation_config))
    room = max_batch + max_queue
    return EngineLoop(lambda: scheduler(graph_runner(model, draft)), tokenizer, own, context, room)


def _default_cache_memory(models: Sequence[Any], others: int) -> int:
    """Returns half of the memory that the weights leave."""
    device = models[0].device
    limit = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory_limit()
    return max(0, limit - others - sum(map(weight_bytes, models))) // 2


def weight_bytes(model: Any) -> int:
    return sum(int(parameter.nbytes) for parameter in model.parameters())


class Engine:
    """Generates replies to many requests at once. Each is the reply that it would get alone.

    Use it as a context manager, or call `close`. Any thread may submit.

    Args:
        draft: What guesses tokens for speculative decoding, as in `generate`.
        context: The most tokens in a prompt and its reply. The default is the model's own limit.
        max_batch: The most requests that run at once.
        max_queue: The most requests that wait.
        cache_memory: The most bytes in all KV caches. The default is half of the memory that the
            weights leave.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        draft: Any = AUTO,
        *,
        context: int | None = None,
        max_batch: int = MAX_BATCH,
        max_queue: int = MAX_QUEUE,
        cache_memory: int | None = None,
    ) -> None:
        limits = Limits(context, max_batch, max_queue, cache_memory)
        self._engine = engine_for(model, tokenizer, draft, limits).start()
        self._prompts = RecentPrompts(model)
        self._format = ChatFormat(tokenizer, TemplateParser)

    def submit(
        self,
        prompt: str | Sequence[int] | Mapping[str, Any],
        max_new_tokens: int | None = None,
        **settings: Any,
    ) -> Job:
        """Queues a prompt, and returns without waiting for the reply. It is greedy by default.

        Args:
            prompt: Text, token ids, or what a processor makes of one text and its images. The
                vision tower runs in this call.
            **settings: Any of min_new_tokens, temperature, top_k, top_p, min_p, seed, stop,
                repetition_penalty, presence_penalty, frequency_penalty, logit_bias, logprobs and
                scores_prompt, which starts at the token first_scored. One of json_schema, regex
                and grammar (Lark or GBNF) holds the text.
        """
        given = self._prompts.of(prompt) if isinstance(prompt, Mapping) else prompt
        return self._engine.submit([(given, Settings(max_new_tokens, **settings))])[0]

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        max_new_tokens: int | None = None,
        *,
        tools: Sequence[dict[str, Any] | Callable[..., Any]] = (),
        tool_choice: str | Mapping[str, Any] | Callable[..., Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Job:
        """Queues a conversation. The job has the reply's `text`, `reasoning` and `tool_calls`.

        The arguments mean what they do in OpenAI's chat completions.

        Args:
            tools: Each is a JSON description, or a function with type hints and a docstring.
            tool_choice: "auto", "none", "required", `allowed_tools`, a tool to call, or its name.
            reasoning_effort: "none" turns reasoning off. Other values go to the chat template.
            reasoning_budget: The number of tokens after which reasoning is ended.
            **settings: As in `submit`. A schema, a regex or a grammar holds the answer alone.
        """
        request = ChatRequest(
            messages,
            [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()],
            getattr(tool_choice, "__name__", tool_choice),
            parallel_tool_calls,
            reasoning_effort,
            reasoning_budget,
            chat_template_kwargs or {},
        )
        context = self._engine.context
        prepared = self._format.prepare(request, Settings(max_new_tokens, **settings), context)
        return self._engine.submit([prepared])[0]

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, and waits for those that it has, unless it cancels them."""
        self._engine.close(cancel)
        self._prompts.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(cancel=error is not None)
