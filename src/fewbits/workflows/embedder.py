"""Turns texts into embeddings, as the model's description says to."""

from typing import Any

import torch

from fewbits.checkpoints.embedding import pipeline_of
from fewbits.errors import InputError
from fewbits.evaluation.pooling import embedding, require_fitting, transformer_of
from fewbits.execution.batches import check_inputs, longest_input, run
from fewbits.execution.text_encoder import TextEncoder
from fewbits.runtime.requests import TooLongError
from fewbits.utils.files import require_unicode

_UNSTATED_LENGTH = 4096  # the most tokens of an input, for a model that states no limit


class Embedder:
    """A long input is cut where the model's description cuts it, and is otherwise refused.

    context: Replaces the description's limit if it is higher. A lower one cuts nothing.
    """

    def __init__(self, model: Any, tokenizer: Any, context: int | None) -> None:
        if (pipeline := pipeline_of(model)) is None:
            raise InputError(f"{type(model).__name__} gives no embeddings")
        require_fitting(pipeline, model.config)
        self._model, self._pipeline = transformer_of(model.eval()), pipeline
        self._encoder = TextEncoder(tokenizer, pipeline)
        longest, described = longest_input(model), pipeline.max_seq_length
        if context and longest and context > longest:
            raise InputError(f"this model takes {longest} tokens at once; lower the context")
        stated = described or tokenizer.model_max_length
        # A tokenizer with no limit states a huge one.
        limit = min(stated, longest or described or _UNSTATED_LENGTH)
        self.context: int = context or limit
        self._cuts = described is not None and self.context >= limit

    def prompt(self, name: str | None) -> str:
        """Returns the prompt of this name, or the default one."""
        prompts = self._pipeline.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InputError(f"there is no prompt {name!r:.40}; this model has {known}")
        return self._pipeline.prompt if name is None else prompts[name]

    def token_ids(self, given: str | list[int], prompt: str) -> list[int]:
        """Returns an input's checked ids. Ids are the whole input, and so get no prompt."""
        if not given:
            raise InputError("an input is empty")
        if isinstance(given, str):
            require_unicode(given, "an input")
            ids = self._encoder.encode(given, prompt, self.context)
        elif flaw := self._encoder.flaw(ids := given, self.context):
            raise InputError(
                f"these token ids are not from this model's tokenizer: {flaw}. Send text instead; "
                "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        if not ids:
            raise InputError("an input has no tokens")
        if len(ids) > self.context and not self._cuts:
            raise TooLongError(f"an input is too long for the context, which holds {self.context}")
        ids = self._encoder.cut(ids, self.context)
        check_inputs(self._model, [torch.tensor([ids])])
        return ids

    def embed(self, ids: list[int], prompt: str) -> torch.Tensor:
        """Returns a float32 vector. Each input runs alone, so no other affects it."""
        with torch.no_grad():
            states = run(self._model, torch.tensor([ids])).last_hidden_state[0]
        unpooled = self._encoder.unpooled(prompt)
        if unpooled and ids[: len(start := self._encoder.frame(prompt).before)] != start:
            unpooled = 0  # These ids came without the prompt.
        vector = embedding(states, self._pipeline, unpooled).float()
        if not vector.isfinite().all():
            raise InputError("the model's outputs are not finite; try wider activations or compute")
        return vector
