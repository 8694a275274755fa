"""All that generating text needs of a model, as plain data."""

from typing import Any, NamedTuple

from fewbits.runtime.draft_models import DRAFTS_SHARE, drafter_of
from fewbits.runtime.engine import EngineLoop, Limits
from fewbits.runtime.graph import Graph
from fewbits.runtime.prediction import PredictingRunner, Predictor
from fewbits.runtime.program import Core
from fewbits.runtime.requests import ModelSettings
from fewbits.runtime.runner import GraphRunner
from fewbits.runtime.scheduler import Scheduler
from fewbits.runtime.store import Store
from fewbits.runtime.text.tokenizer import TokenizerData


class NotCacheableError(Exception):
    """Says why a model cannot be kept in the cache."""


class CompiledModel(NamedTuple):
    """A language model that runs wholly as steps, with whatever guesses its tokens."""

    graph: Graph
    predictor: Predictor | None  # its own prediction head, or an assistant
    smaller: tuple[Graph, float] | None  # a draft model, and its longest context
    settings: ModelSettings
    tokenizer: TokenizerData | None  # None if only transformers can tokenize for it
    longest: int | None  # the most tokens that it takes, if it states a limit
    takes_images: bool
    path: str  # how it runs, in the words that the commands print
    warnings: tuple[str, ...] = ()  # those that loading it gave

    def engine(self, core: Core, tokenizer: Any, draft: str, limits: Limits) -> EngineLoop:
        """draft: "none", "lookup", or anything else for the best that the model has."""
        context, max_batch, max_queue, memory, pool = limits
        assert context is not None
        assert memory is not None
        for_draft = memory * DRAFTS_SHARE * bool(self.smaller)
        if self.predictor and draft not in ("none", "lookup"):
            runner: GraphRunner = PredictingRunner(self.graph, core, 1, self.predictor)
        else:
            runner = GraphRunner(self.graph, core)
        store = Store(runner, memory - for_draft, True, pool)
        smaller = self.smaller and (GraphRunner(self.smaller[0], core), self.smaller[1])
        drafter = None if draft == "none" else drafter_of(runner, store, smaller, for_draft)
        scheduler, room = Scheduler(runner, store, drafter, max_batch), max_batch + max_queue
        return EngineLoop(lambda: scheduler, tokenizer, lambda: self.settings, context, room)
