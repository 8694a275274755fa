"""Loads the models that `fewbits serve` offers, into one memory limit and onto one worker."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewbits.cli.runnable import Runnable
from fewbits.cli.running import Loading
from fewbits.errors import InputError
from fewbits.numeric.budgets import format_size
from fewbits.runtime.chat import usable_context
from fewbits.runtime.engine import EngineLoop, Limits
from fewbits.runtime.pool import Pool
from fewbits.runtime.worker import Worker
from fewbits.server.models import Served
from fewbits.workflows.language_model import LanguageModel


class Offer(ExitStack):
    """The models, as a context manager. The constructor checks the options.

    draft: It is the first model's. The others take it too, if it is "lookup" or "none".
    """

    def __init__(
        self, sources: list[str], names: list[str] | None, draft: str, loading: Loading
    ) -> None:
        super().__init__()
        if names and len(names) != len(sources):
            raise InputError(f"give --name once for each model, which is {len(sources)} times")
        own = names or sources
        if twice := next((name for name in own if own.count(name) > 1), None):
            raise InputError(f"two models have the name {twice}; give each its own with --name")
        later = draft if draft.strip().lower() in ("lookup", "none") else "auto"
        self._models = [
            _Model(
                [name] if names else [name, _short(name)],
                Runnable(source, later if index else draft, loading),
            )
            for index, (name, source) in enumerate(zip(own, sources, strict=True))
        ]

    @property
    def takes_images(self) -> bool:
        return any(x.runnable.kind == "text" and x.runnable.takes_images for x in self._models)

    def start(self, limits: Limits) -> list[tuple[Served, str]]:
        """Returns each model, with what to tell the user of it.

        The context is that of the language models, or of the others if there is none.
        """
        for each in self._models:
            self.enter_context(each.runnable)
        generators = [each for each in self._models if each.runnable.kind == "text"]
        if self._models[0].runnable.has_draft_model and generators != self._models[:1]:
            raise InputError("a draft model goes with one language model, which is named first")
        for each in generators:
            usable_context(each.runnable.longest_context, limits.context)
        worker = self.enter_context(closing(Worker()))
        for each in self._models:
            if each in generators:
                each.nbytes = each.runnable.prepare()
            else:
                each.start_encoder(limits._replace(context=None) if generators else limits, worker)
        limits, weights = limits._replace(pool=Pool()), sum(each.nbytes for each in self._models)
        for each in generators:
            engine = each.runnable.engine(limits, weights - each.nbytes).start(worker)
            limits = limits._replace(cache_memory=engine.cache_memory)
            self.callback(each.start_generator(engine, limits, len(generators) > 1).close)
        return [(Served(x.names, x.runnable.kind, x.model), x.facts) for x in self._models]


def _short(source: str) -> str:
    """Returns the last part of a path, or of a hub id without its revision."""
    return Path(source if Path(source).exists() else source.partition("@")[0]).absolute().name


@dataclass(eq=False)
class _Model:
    names: list[str]
    runnable: Runnable
    nbytes: int = 0  # of its weights
    model: Any = None
    facts: str = ""

    def start_generator(self, engine: EngineLoop, limits: Limits, shares: bool) -> LanguageModel:
        runnable, cache = self.runnable, format_size(engine.cache_memory)
        tower = runnable.show if runnable.takes_images else None
        self.model = model = LanguageModel(engine, runnable.tokenizer, tower)
        self.facts = (
            f"with a context of {model.context} tokens, {limits.max_batch} replies at once, "
            f"{cache} of {'shared ' * shares}cache; {runnable.path}"
        )
        return model

    def start_encoder(self, limits: Limits, worker: Worker) -> None:
        from fewbits.inference.adapter import describe_path
        from fewbits.inference.engine import weight_bytes
        from fewbits.workflows.embedder import Embedder
        from fewbits.workflows.reranker import Reranker

        runnable, room = self.runnable, limits.max_batch + limits.max_queue
        loaded, kind = runnable.load(False), Embedder if runnable.kind == "embedding" else Reranker
        self.model = kind(loaded, runnable.tokenizer, limits.context, worker, room)
        self.nbytes = weight_bytes(loaded)
        purpose = "embeddings" if kind is Embedder else "reranking"
        context = f"a context of {self.model.context} tokens"
        context += "" if self.model.is_batched else ", an input at a time"
        self.facts = f"for {purpose}, with {context}; {describe_path(loaded)}"
