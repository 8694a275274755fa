"""A model's place in the cache, and all that decides whether the entry there is current."""

from pathlib import Path
from typing import Self

from fewbits.checkpoints.hub import HubModel
from fewbits.checkpoints.sources import Place
from fewbits.checkpoints.stamps import Stamps, code_stamps, source_stamps, wait_until_settled
from fewbits.cli.render.terminal import complain
from fewbits.cli.running import Loading
from fewbits.kernels import _core
from fewbits.kernels.native import KERNELS, chosen_isa
from fewbits.runtime.cached.entries import DamagedError, Label
from fewbits.runtime.cached.folder import FOLDER_VARIABLE, Mapped, ModelCache
from fewbits.runtime.cached.model import CompiledModel, NotCacheableError
from fewbits.utils.digests import digest_of


class CacheSlot:
    """There is one for each model, draft model and set of options. A new entry replaces the old."""

    def __init__(self, cache: ModelCache, kernels: _core.Kernels, loading: Loading) -> None:
        self.cache, self.kernels, self._loading = cache, kernels, loading
        self._code = code_stamps()
        self._places: list[Place] = []
        self._stamps: Stamps = {}

    @classmethod
    def of(cls, loading: Loading) -> Self | None:
        """Returns None if the cache is off, or the model is not to run on the core."""
        kernels = KERNELS.get(chosen_isa()) if loading.device.strip().lower() == "cpu" else None
        cache = ModelCache.from_environment()
        return cls(cache, kernels, loading) if cache and kernels else None

    def find(self, places: list[Place]) -> Mapped | None:
        """places: that of the model, and then that of any draft model."""
        self._places, self._stamps = places, _stamps_of(places)
        try:
            return self.cache.find(*self._key(), self.kernels)
        except DamagedError:
            complain(f"the cached copy of {places[0].source} is damaged, and is made again", "note")
            return None

    def watch(self, places: list[Place]) -> None:
        """Notes how the files are. Call it before reading any of them."""
        self._places, self._stamps = places, _stamps_of(places)
        wait_until_settled(self._stamps)

    def is_unchanged(self) -> bool:
        """Tells whether the files are as they were, but for those that the hub has delivered."""
        folders = {model.folder for model in self._on_hub()}
        now = _stamps_of(self._places)
        added = (Path(name).parents for name in now.keys() - self._stamps.keys())
        are_downloads = all(folders.intersection(parents) for parents in added)
        return are_downloads and self._stamps.items() <= now.items()

    def _on_hub(self) -> list[HubModel]:
        return [x.source for x in self._places if isinstance(x.source, HubModel)]

    def keep(self, model: CompiledModel) -> Mapped:
        """Writes the entry and maps it, or raises `NotCacheableError`."""
        if not self.is_unchanged():
            raise NotCacheableError("its files changed while they were read")
        self._stamps = _stamps_of(self._places)
        try:
            return self.cache.keep(*self._key(), model, self.kernels)
        except DamagedError:
            raise NotCacheableError(f"{self.cache.folder} damaged what was written") from None
        except OSError as error:
            raise NotCacheableError(
                f"{self.cache.folder} cannot be written ({error.strerror or error}); set "
                f"{FOLDER_VARIABLE} to another folder, or to off"
            ) from None

    def _key(self) -> tuple[str, Label]:
        loading, (model, *draft) = self._loading, (place.name for place in self._places)
        recipe = loading.recipe_file and loading.recipe_file.resolve()
        given = loading.types | {"recipe": recipe, "draft": "".join(draft)}
        given |= {"method": loading.method} if loading.method != Loading.method else {}
        options = " ".join(f"--{k.replace('_', '-')} {x}" for k, x in given.items() if x)
        # Each installation has entries of its own, so that two do not keep replacing one.
        name = model, options, self.kernels.name, __file__
        stamp = name, loading.settings, sorted(self._stamps.items()), self._code
        is_offline = any(each.is_offline for each in self._on_hub())
        digests = [digest_of(ascii(each).encode()) for each in (name, stamp)]
        return digests[0], Label(model, options, digests[1], is_offline)


def _stamps_of(places: list[Place]) -> Stamps:
    each = (source_stamps(place.files) for place in places)
    return {name: stamp for stamps in each for name, stamp in stamps.items()}
