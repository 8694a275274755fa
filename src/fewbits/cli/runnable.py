"""A model for `generate`, `chat` or `serve`: mapped from the cache, or else loaded and kept there.

This module imports torch and transformers only when it has to load a model.
"""

import atexit
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, Self

from fewbits.checkpoints import sources
from fewbits.cli import options
from fewbits.cli.cache_slot import CacheSlot
from fewbits.cli.render.terminal import complain, quiet_libraries, track
from fewbits.cli.running import Loading
from fewbits.errors import InputError
from fewbits.kernels import _core
from fewbits.numeric.choices import DRAFT_NAMES, as_method
from fewbits.numeric.recipes import Recipe
from fewbits.runtime.cached.folder import Mapped
from fewbits.runtime.cached.model import NotCacheableError
from fewbits.runtime.chat import usable_context
from fewbits.runtime.engine import EngineLoop, Limits
from fewbits.runtime.images import Shown
from fewbits.runtime.program import Core
from fewbits.runtime.text.tokenizer import PlainTokenizer
from fewbits.utils.limits import memory_limit
from fewbits.utils.threads import thread_count

# A draft that is not quantized gets this format, which needs no calibration to guess well.
_DRAFT_FORMAT = "int6:g32"


class Runnable(ExitStack):
    """A model to run, as a context manager. The constructor checks the options.

    uses_cache: False loads the model in torch, and leaves the cache alone.
    """

    def __init__(self, source: str, draft: str, loading: Loading, uses_cache: bool = True) -> None:
        super().__init__()
        self._loading, self._recipe = loading, loading.recipe()
        as_method(loading.method)  # This raises if there is no such method.
        others = loading.types.keys() - {"compute", "kv_cache"}
        self._changes_more = bool(loading.recipe_file) or any(map(loading.types.get, others))
        self._draft = draft.strip().lower()
        self.has_draft_model = self._draft not in DRAFT_NAMES
        places = [*map(sources.locate, [source, draft] if self.has_draft_model else [source])]
        self.source = places[0].source
        self._draft = places[1].source if self.has_draft_model else self._draft
        self._warnings: list[str] = []
        self._in_torch: tuple[Any, Any] | None = None  # a model that is not cached, and its draft
        self._slot = CacheSlot.of(loading) if uses_cache else None
        self._mapped = self._slot.find(places) if self._slot else None
        if self._mapped and self._draft == "mtp" and not self._mapped.model.predictor:
            self._mapped = None  # Loading the model shows why it has no prediction head.
        if self._mapped is None:
            places = [*map(sources.checked, places)]
            if self._slot:
                self._slot.watch(places)

    def __enter__(self) -> Self:
        self.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: self._warn(str(message))
        for message in self._mapped.model.warnings if self._mapped else ():
            self._warn(message)
        return self

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)
            complain(message, "warning")

    # What is known of the model before its weights are read.

    @cached_property
    def _described(self) -> tuple[Any, Any]:
        """The config and the tokenizer, as transformers reads them."""
        with _without_collections():
            self.enter_context(quiet_libraries(shows_warnings=False))
            from fewbits.checkpoints.tokenizers import load_tokenizer
            from fewbits.inference.chat import require_language_model
            from fewbits.models import load

            config, tokenizer = load.load_config(self.source), load_tokenizer(self.source)
        if load.is_quantized(config) and self._changes_more:
            raise InputError(
                f"{self.source} is already quantized; only --compute and --kv-cache can change"
            )
        if self.has_draft_model:
            require_language_model(load.load_config(self._draft), self._draft)
            if load_tokenizer(self._draft).get_vocab() != tokenizer.get_vocab():
                raise InputError(
                    f"{self._draft} has another tokenizer than {self.source}, and so cannot draft"
                )
        return config, tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        if self._mapped and self._mapped.model.tokenizer:
            return PlainTokenizer(self._mapped.model.tokenizer)
        if self._mapped:
            complain(f"{self.source} starts slowly, since its tokenizer needs transformers", "note")
        return self._described[1]

    @cached_property
    def kind(self) -> Literal["text", "embedding", "rerank"]:
        if self._mapped:
            return "text"
        config = self._described[0]
        from fewbits.workflows.encoders import kind_of

        return kind_of(config) or "text"

    @property
    def takes_images(self) -> bool:
        if self._mapped:
            return self._mapped.model.takes_images
        return hasattr(self._described[0], "vision_config")

    @cached_property
    def longest_context(self) -> int | None:
        """The most tokens that the model takes. It raises unless the model generates text."""
        if self._mapped:
            return self._mapped.model.longest
        config = self._described[0]
        from fewbits.execution.batches import longest_context
        from fewbits.inference.chat import require_language_model

        require_language_model(config, self.source)
        return longest_context(config)

    @cached_property
    def processor(self) -> Any:
        """What prepares images. It raises if the model can be shown none."""
        config = self._described[0]
        from fewbits.checkpoints.images import load_processor
        from fewbits.inference.images import require_images

        processor = load_processor(self.source)
        require_images(config)
        return processor

    # The model in torch.

    def load(self, is_causal: bool = True) -> Any:
        """Loads the model, and quantizes it in memory if an option gives a format."""
        config, recipe, loading = self._described[0], self._recipe, self._loading
        if not (self._changes_more or loading.compute):
            return _load(self.source, config, None, loading)
        if "weights" not in loading.settings:
            from fewbits.modules.meta_model import skeleton

            recipe = options.with_default_weights(recipe, skeleton(config), is_causal)
        return _load(self.source, config, recipe, loading)

    @cached_property
    def _loaded(self) -> Any:
        with self._spilling():
            return self.load()

    def _load_draft(self) -> Any:
        if not self.has_draft_model:
            return self._draft
        from fewbits.models.load import load_config

        loading = Loading(method="nearest", device=self._loading.device)
        recipe = Recipe(_DRAFT_FORMAT, _DRAFT_FORMAT)
        return _load(self._draft, load_config(self._draft), recipe, loading)

    @contextmanager
    def _spilling(self) -> Iterator[None]:
        """Tiles the weights into temporary files if they would take half of the memory."""
        from fewbits.kernels.base.memory import allocations_in_files
        from fewbits.models.load import is_quantized

        with ExitStack() as stack:
            is_packed = is_quantized(self._described[0])
            if self._slot and is_packed and sources.weight_bytes(self.source) > memory_limit() // 2:
                with suppress(OSError):  # Keeping the model will fail too, and say why.
                    self._slot.cache.create()
                    stack.enter_context(allocations_in_files(self._slot.cache.folder))
            yield

    def show(self, picture: Any) -> Shown:
        """Runs the vision tower on an image. A mapped model is loaded in torch for that."""
        processor, loaded = self.processor, self._loaded
        if self._mapped and self._slot and not self._slot.is_unchanged():
            raise InputError(f"{self.source} has changed since it was loaded; start again")
        from fewbits.inference.images import show

        return show(loaded, processor, picture)

    # The engine.

    def prepare(self) -> int:
        """Loads a language model, unless it is mapped, and returns the bytes of its weights."""
        if self._mapped is None and self._in_torch is None:
            self._in_torch = self._loaded, self._load_draft()
            self._mapped = self._keep(*self._in_torch)
            if self._mapped:
                self._in_torch = None
                del self._loaded
                gc.collect()
                _core.release_freed_memory()
        if self._mapped:
            return self._mapped.nbytes
        from fewbits.inference.engine import weight_bytes

        return weight_bytes(self._loaded)

    def engine(self, limits: Limits, other_weights: int = 0) -> EngineLoop:
        """other_weights: the bytes of the other models that are served."""
        limits = limits._replace(context=usable_context(self.longest_context, limits.context))
        tokenizer, weights = self.tokenizer, self.prepare() + other_weights
        if self._in_torch:
            from fewbits.inference.engine import engine_for

            loaded, draft = self._in_torch
            return engine_for(loaded, tokenizer, draft, limits, other_weights)
        if limits.cache_memory is None:
            # The system drops mapped weights when it needs their memory, so they may exceed it.
            memory = memory_limit()
            limits = limits._replace(cache_memory=max(memory - weights, memory // 4) // 2)
        assert self._slot is not None
        assert self._mapped is not None
        threads = thread_count()
        core = Core(self._slot.kernels, lambda: threads)
        return self._mapped.model.engine(core, tokenizer, self._draft, limits)

    def _keep(self, loaded: Any, draft: Any) -> Mapped | None:
        from fewbits.inference.compiling import compile_model
        from fewbits.models.load import is_quantized

        if self._slot and is_quantized(loaded.config):
            try:
                model = compile_model(loaded, self.tokenizer, draft)
                return self._slot.keep(model._replace(warnings=tuple(self._warnings)))
            except NotCacheableError as error:
                complain(f"{self.source} is not cached for its next start: {error}", "note")
        return None

    @property
    def path(self) -> str:
        """Says how the model runs."""
        if self._mapped:
            return self._mapped.model.path
        from fewbits.inference.runners import describe_generation

        return describe_generation(self._loaded)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Keeps the garbage collector off the lasting objects that importing transformers makes."""
    if "transformers" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.
        gc.enable()


def _load(source: str, config: Any, recipe: Recipe | None, loading: Loading) -> Any:
    from fewbits.models import load

    if load.is_quantized(config):
        return load.load_model(source, loading.device, loading.compute, kv_cache=loading.kv_cache)
    model = load.load_model(source, loading.device, kv_cache=loading.kv_cache)
    if recipe:
        from fewbits.workflows.quantize_model import quantize_model

        return quantize_model(model, recipe, loading.method, track=track)
    complain(
        f"{source} is not quantized, and runs as it is; for speed add --weights int8, or save "
        f"a smaller one with `fewbits quantize {source} -o FOLDER`",
        "note",
    )
    return model
