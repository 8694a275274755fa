"""A language model as a server holds it: its engine, its chat format and its vision tower."""

import hashlib
import io
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from fewbits.errors import InputError
from fewbits.inference.tool_calls import TemplateParser
from fewbits.runtime.chat_requests import ChatFormat
from fewbits.runtime.engine import EngineLoop
from fewbits.runtime.images import KEPT_BYTES, Shown
from fewbits.runtime.worker import Worker


class LanguageModel:
    """tower: runs the vision tower on a picture. It is None if the model has none."""

    def __init__(
        self, engine: EngineLoop, tokenizer: Any, tower: Callable[[Any], Shown] | None = None
    ) -> None:
        self.engine, self.tokenizer, self.context = engine, tokenizer, engine.most_tokens
        self.chat, self._tower = ChatFormat(tokenizer, TemplateParser), tower
        self._shown = OrderedDict[object, Shown]()
        # An image can take minutes, for which the replies of other requests must not stand still.
        self._worker = Worker("fewbits vision") if tower else None

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of replies that are running, and that are waiting."""
        return self.engine.load

    def close(self) -> None:
        self.engine.close(cancel=True)
        if self._worker:
            self._worker.close()

    def require_images(self) -> None:
        if not self._tower:
            raise InputError("this model has no vision tower, and takes no images")

    def show(self, file: bytes, name: str, scope: Hashable) -> Future[Shown]:
        """Only requests of one scope share an image, so that timing tells nothing of others'."""
        assert self._worker is not None
        return self._worker.submit(self._show, file, name, scope)

    def _show(self, file: bytes, name: str, scope: Hashable) -> Shown:
        from fewbits.checkpoints.images import decode_image  # Most servers never need Pillow.

        assert self._tower is not None
        if (key := (scope, hashlib.sha256(file).digest())) not in self._shown:
            self._shown[key] = self._tower(decode_image(io.BytesIO(file), name))
        self._shown.move_to_end(key)
        kept = self._shown.values()
        while len(kept) > 1 and sum(each.prompt.image_bytes for each in kept) > KEPT_BYTES:
            self._shown.popitem(last=False)
        return self._shown[key]
