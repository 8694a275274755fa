"""Turning the text or tensors that a user gives into batches, as each kind of model takes them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fewbits.checkpoints.embedding import cross_encoder_of
from fewbits.checkpoints.native import load_tensors
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.errors import InputError
from fewbits.evaluation.pooling import require_fitting
from fewbits.evaluation.tasks import Embedding, Ranking, task_of
from fewbits.execution.batches import (
    check_inputs,
    is_causal,
    longest_input,
    require_standalone,
    token_count,
    windows,
)
from fewbits.execution.text_encoder import TextEncoder
from fewbits.workflows.corpus import CHARACTERS_A_TOKEN, Corpus, SampleSource
from fewbits.workflows.pairs import Query, built_in_queries, queries_in, sentences_of

_DEFAULT_CONTEXT = 512
_EXAMPLES_AT_ONCE = 4


def writes_text(skeleton: Any) -> bool:
    """Tells whether a model is a causal language model, and is not put to use as a reranker."""
    return is_causal(skeleton) and not cross_encoder_of(skeleton)


class ModelInputs:
    """Reads samples for a model. The constructor raises if fewbits cannot apply all its modules."""

    def __init__(self, source: str, skeleton: Any, context: int | None) -> None:
        require_standalone(skeleton)
        self._source, self._skeleton = source, skeleton
        self.is_causal, self.cross_encoder = writes_text(skeleton), cross_encoder_of(skeleton)
        self._task = task_of(skeleton)
        self._pipeline = self._task.pipeline
        require_fitting(self._pipeline, skeleton.config)
        self.takes_text = skeleton.main_input_name == "input_ids"
        self.tokenizer: Any = load_tokenizer(source) if self.takes_text else None
        longest = longest_input(skeleton) if self.takes_text else None
        limits = _DEFAULT_CONTEXT, longest, self._pipeline.max_seq_length
        self.context = context or min(filter(None, limits))
        if longest and self.context > longest:
            raise InputError(f"{source} takes {longest} tokens at once; lower --context")

    def evaluation(
        self, given: SampleSource, is_built_in: bool, limit: int
    ) -> tuple[list[object], Embedding | Ranking]:
        """Returns batches of about `limit` tokens in all, and what to measure besides outputs."""
        given, task = None if is_built_in and not self.takes_text else given, self._task
        if not isinstance(given, str | Corpus):
            return self.batches(given, limit), task
        if self.cross_encoder:
            text = self._start_of(given, limit)
            queries = built_in_queries("evaluation") if is_built_in else queries_in(text)
            groups = self._pairs(queries, limit)
            batches = [batch for group in groups for batch in group]
            return batches, Ranking(self.cross_encoder, [*map(len, groups)])
        batches = self.batches(given, limit)
        if isinstance(task, Embedding):
            unpooled = self._encoder.unpooled(task.pipeline.prompt)
            task = replace(task, sentences=self._sentences(given, limit), unpooled=unpooled)
        # A classifier gives one result for a whole window, and a few of those would show nothing.
        elif type(self._skeleton).__name__.endswith("ForSequenceClassification"):
            batches += self._sentences(given, limit)
        return batches, task

    def calibration(self, given: SampleSource, limit: int) -> list[object]:
        """Is `batches`, but a cross-encoder gets pairs, and fewbits' own if there is no text."""
        if not self.cross_encoder or isinstance(given, Path):
            return self.batches(given, limit)
        text = None if given is None else self._start_of(given, limit)
        queries = built_in_queries("calibration") if text is None else queries_in(text)
        return [batch for group in self._pairs(queries, limit) for batch in group]

    def batches(self, given: SampleSource, limit: int) -> list[object]:
        """Cuts text into windows of at most `limit` tokens in all, or reads a file of tensors."""
        if given is None:
            return []
        if isinstance(given, Path):
            return self._read_tensors(given)
        if not self.takes_text:
            raise InputError(
                f"{self._source} takes {self._skeleton.main_input_name}, not text; "
                "give a .safetensors file that holds them"
            )
        if not self.is_causal:
            ids = self._encoder.unframed(self._start_of(given, limit), self._pipeline.prompt)
        elif isinstance(given, Corpus):
            ids = given.ids(self.tokenizer, limit)
        else:
            ids = self.tokenizer.encode(self._start_of(given, limit), verbose=False)
        if len(ids) < 2:
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            raise InputError(f"the text {text.strip()[:40]!r} is too short; give a longer one")
        if self.is_causal:
            return windows(torch.tensor(ids[:limit]), self.context)
        # An encoder expects its special tokens and its prompt in each window.
        frame = self._encoder.frame(self._pipeline.prompt)
        if (room := self.context - frame.size) < 1:
            raise InputError(f"{self.context} tokens leave no room for a text; raise --context")
        starts = range(0, len(ids), room)[: -(-limit // self.context)]
        return [torch.tensor([frame(ids[start : start + room])]) for start in starts]

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self._pipeline)

    def _start_of(self, given: Any, tokens: int) -> str:
        """Returns enough of a text or a corpus for this many tokens."""
        characters = CHARACTERS_A_TOKEN * tokens
        text: str = given.text(characters) if isinstance(given, Corpus) else given
        return text[:characters]

    def _sentences(self, given: SampleSource, limit: int) -> list[object]:
        """Returns a batch for each of the text's first sentences, up to about `limit` tokens."""
        encoder, prompt, most = self._encoder, self._pipeline.prompt, self.context
        texts = sentences_of(self._start_of(given, limit))
        encoded = (encoder.cut(encoder.encode(text, prompt, most), most) for text in texts)
        return [*_first(limit, (torch.tensor([ids]) for ids in encoded if ids))]

    def _pairs(self, queries: list[Query], limit: int) -> list[list[object]]:
        """Returns a batch for each passage of each query, up to about `limit` tokens."""
        encoder, groups = self._encoder, []
        for query, passages in queries:
            pairs = (pair for pair, _ in encoder.pairs(query, passages, self.context))
            tensors = ({name: torch.tensor([x]) for name, x in pair.items()} for pair in pairs)
            if group := [*_first(limit, tensors)]:
                groups.append(group)
            if (limit := limit - sum(map(token_count, group))) <= 0:
                break
        return groups

    def _read_tensors(self, path: Path) -> list[object]:
        tensors, main = load_tensors(path), self._skeleton.main_input_name
        if main not in tensors:
            raise InputError(f"{path} has no tensor {main!r}, which {self._source} takes")
        if len({values.shape[:1] for values in tensors.values()}) > 1 or tensors[main].ndim < 2:
            raise InputError(f"each tensor of {path} must have one entry for each example, first")
        if not tensors[main].numel() or not all(t.isfinite().all() for t in tensors.values()):
            raise InputError(f"{path} is empty, or holds NaN or infinity")
        pieces = zip(*(values.split(_EXAMPLES_AT_ONCE) for values in tensors.values()), strict=True)
        batches: list[object] = [dict(zip(tensors, piece, strict=True)) for piece in pieces]
        check_inputs(self._skeleton, batches)
        return batches


def _first(tokens: int, batches: Iterable[object]) -> Iterator[object]:
    """Yields batches until they have this many tokens."""
    for batch in batches:
        yield batch
        if (tokens := tokens - token_count(batch)) <= 0:
            return
