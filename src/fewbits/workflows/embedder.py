"""Turns texts into embeddings, as the model's description says to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fewbits.checkpoints.embedding import pipeline_of
from fewbits.contents.pipeline import Normalize
from fewbits.errors import InputError
from fewbits.evaluation.pooling import embedding, require_fitting
from fewbits.execution.batches import check_inputs
from fewbits.inference.batched import Tokens
from fewbits.runtime.requests import TooLongError
from fewbits.runtime.worker import Worker
from fewbits.utils.files import require_unicode
from fewbits.workflows.encoder_queue import EncoderJob
from fewbits.workflows.encoders import Encoder, require_finite


class Embedder(Encoder):
    """context: Replaces the description's limit if it is higher. A lower one cuts nothing."""

    def __init__(
        self, model: Any, tokenizer: Any, context: int | None, worker: Worker, most_requests: int
    ) -> None:
        if (pipeline := pipeline_of(model)) is None:
            raise InputError(f"{type(model).__name__} gives no embeddings")
        require_fitting(pipeline, model.config)
        super().__init__(model, tokenizer, pipeline, context, worker, most_requests)
        self._cuts = pipeline.max_seq_length is not None and self.context >= self._own_limit
        sample = {"input_ids": self._encoder.encode("a", "", self.context)}
        (output,) = worker.submit(self._batched.outputs, [sample]).result()
        self.dimensions = len(embedding(output.last_hidden_state[0], pipeline))

    def submit(
        self,
        inputs: Sequence[str | list[int]],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncates: bool | None = None,
        most_tokens: int | None = None,
    ) -> EncoderJob:
        """Checks a request and queues it. Its results are NumPy vectors of float32.

        dimensions: The first values that are kept. They are normalized again if the model's are.
        truncates: Whether an input is cut to the context, or else refused. By default it is cut
            only where the model's description cuts it.
        most_tokens: Each input is first cut to this many, which include the special ones.
        """
        prompt, pipeline = self._prompt(prompt_name), self._pipeline
        if prompt_name is not None and not all(isinstance(each, str) for each in inputs):
            raise InputError("token ids are the whole input, and get no prompt")
        if dimensions is not None:
            if not 1 <= dimensions <= self.dimensions:
                raise InputError(f"dimensions must be from 1 to {self.dimensions} for this model")
            pipeline = replace(pipeline, truncate_dim=dimensions)
        normalizes = dimensions is not None and pipeline.steps[-1:] == (Normalize(),)
        cuts, most = self._cuts if truncates is None else truncates, self.context
        if most_tokens is not None:
            if most_tokens <= self._encoder.frame("").size:
                raise InputError(f"{most_tokens} tokens leave no room for a text; allow more")
            cuts, most = cuts or most_tokens <= most, min(most, most_tokens)
        unpooled = self._encoder.unpooled(prompt)
        start = self._encoder.frame(prompt).before if unpooled else []

        def read(tokens: Tokens, output: Any) -> Any:
            has_prompt = tokens["input_ids"][: len(start)] == start  # Ids may come without it.
            vector = embedding(output.last_hidden_state[0], pipeline, unpooled * has_prompt)
            vector = torch.nn.functional.normalize(vector, dim=0) if normalizes else vector
            return require_finite(vector.float()).numpy()

        return self._queue.submit((self._tokens(x, prompt, most, cuts) for x in inputs), read)

    def _prompt(self, name: str | None) -> str:
        """Returns the prompt of this name, or the default one."""
        prompts = self._pipeline.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InputError(f"there is no prompt {name!r:.40}; this model has {known}")
        return self._pipeline.prompt if name is None else prompts[name]

    def _tokens(self, given: str | list[int], prompt: str, most: int, cuts: bool) -> Tokens:
        """Returns an input's checked ids. Ids are the whole input, and so get no prompt."""
        if not given:
            raise InputError("an input is empty")
        if isinstance(given, str):
            require_unicode(given, "an input")
            ids = self._encoder.encode(given, prompt, most)
        elif flaw := self._encoder.flaw(ids := given, self.context):
            raise InputError(
                f"these token ids are not from this model's tokenizer: {flaw}. Send text instead; "
                "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        if not ids:
            raise InputError("an input has no tokens")
        if len(ids) > most and not cuts:
            raise TooLongError(f"an input is too long for the context, which holds {self.context}")
        ids = self._encoder.cut(ids, most)
        check_inputs(self._model, [torch.tensor([ids])])
        return {"input_ids": ids}
