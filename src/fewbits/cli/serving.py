"""Loads the models that `fewbits serve` offers, into one memory limit and onto one worker."""

from contextlib import ExitStack, closing
from pathlib import Path

from fewbits.cli.runnable import Runnable
from fewbits.cli.running import Loading
from fewbits.errors import InputError
from fewbits.numeric.budgets import format_size
from fewbits.numeric.choices import DRAFT_NAMES
from fewbits.runtime.chat import usable_context
from fewbits.runtime.engine import Limits
from fewbits.runtime.pool import Pool
from fewbits.runtime.worker import Worker
from fewbits.server.models import Served
from fewbits.workflows.language_model import LanguageModel


class Offer(ExitStack):
    """The models, as a context manager. The constructor checks the options."""

    def __init__(self, sources: list[str], names: list[str] | None, draft: str, loading: Loading) -> None:
        super().__init__()
        if names and len(names) != len(sources):
            raise InputError(f"give --name once for each model, which is {len(sources)} times")
        own = names or sources
        if twice := next((name for name in own if own.count(name) > 1), None):
            raise InputError(f"two models have the name {twice}; give each its own with --name")
        self._names = [[x] if names else [x, Path(x).absolute().name] for x in own]
        self._has_draft_model = draft.strip().lower() not in DRAFT_NAMES
        # The draft is the first model's, and the others have the default.
        drafts = [draft, *[draft if draft.strip().lower() in ("lookup", "none") else "auto"] * len(own)]
        self._runnables = [Runnable(x, y, loading) for x, y in zip(sources, drafts, strict=False)]
        self.facts: list[str] = []  # about each model, once it has started

    @property
    def takes_images(self) -> bool:
        return any(each.kind == "text" and each.takes_images for each in self._runnables)

    def start(self, limits: Limits) -> list[Served]:
        """The context is that of the language models, or of the others if there is none."""
        runnables = [*map(self.enter_context, self._runnables)]
        generators = [each for each in runnables if each.kind == "text"]
        if self._has_draft_model and generators != runnables[:1]:
            raise InputError("a draft model goes with one language model, which is named first")
        for each in generators:
            usable_context(each.longest_context, limits.context)
        worker = self.enter_context(closing(Worker()))
        served: dict[int, tuple[Served, str]] = {}
        weights = {id(each): each.prepare() for each in generators}
        for index, each in enumerate(runnables):
            if each.kind != "text":
                own = limits._replace(context=None) if generators else limits
                served[index], weights[id(each)] = self._encoder(index, own, worker)
        limits = limits._replace(pool=Pool())
        for index, each in enumerate(runnables):
            if each.kind == "text":
                engine = each.engine(limits, sum(weights.values()) - weights[id(each)]).start(worker)
                limits = limits._replace(cache_memory=engine.cache_memory)
                model = LanguageModel(engine, each.tokenizer, each.show if each.takes_images else None)
                self.callback(model.close)
                cache = f"{format_size(engine.cache_memory)} of {'shared ' * (len(generators) > 1)}cache"
                facts = f"with a context of {model.context} tokens, {limits.max_batch} replies at once"
                served[index] = Served(self._names[index], "text", model), f"{facts}, {cache}; {each.path}"
        self.facts = [served[index][1] for index in sorted(served)]
        return [served[index][0] for index in sorted(served)]

    def _encoder(self, index: int, limits: Limits, worker: Worker) -> tuple[tuple[Served, str], int]:
        """Returns a model with its facts, and the bytes of its weights."""
        from fewbits.inference.adapter import describe_path
        from fewbits.inference.engine import weight_bytes
        from fewbits.workflows.embedder import Embedder
        from fewbits.workflows.reranker import Reranker

        runnable, room = self._runnables[index], limits.max_batch + limits.max_queue
        loaded, kind = runnable.load(False), Embedder if runnable.kind == "embedding" else Reranker
        model = kind(loaded, runnable.tokenizer, limits.context, worker, room)
        purpose = "embeddings" if kind is Embedder else "reranking"
        facts = f"for {purpose}, with a context of {model.context} tokens; {describe_path(loaded)}"
        return (Served(self._names[index], runnable.kind, model), facts), weight_bytes(loaded)
