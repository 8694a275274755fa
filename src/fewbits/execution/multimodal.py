"""What differs when a language model is also given images."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from greenlet import getcurrent
from torch import nn

from fewbits.execution.batches import is_causal, text_config, token_ids, unpadded_positions


class Exchange(dict[str, torch.Tensor]):
    """A batch of one question about an image and its reply, which begins at `reply_start`."""

    def __init__(self, prompt: Mapping[str, torch.Tensor], reply: torch.Tensor) -> None:
        super().__init__(prompt)
        ids = prompt["input_ids"]
        self.reply_start = ids.shape[1]
        # A prompt ends in text, so its last token's mask and type are those of the reply's tokens.
        for name, values in prompt.items():
            if values.shape[:2] == ids.shape and not name.startswith(("pixel", "image")):
                last = values[:, -1:].repeat_interleave(len(reply), 1)
                self[name] = torch.cat([values, last], 1)
        self["input_ids"][0, self.reply_start :] = reply


def has_images(batch: object) -> bool:
    """Tells whether a batch has both token ids and images."""
    return isinstance(batch, Mapping) and batch.keys() >= {"input_ids", "pixel_values"}


def by_kind(batches: list[object]) -> tuple[list[object], list[object]]:
    """Returns the batches without images, and those with."""
    return [each for each in batches if not has_images(each)], [*filter(has_images, batches)]


def tower_modules(model: Any) -> set[nn.Module]:
    """Returns the modules that come before a language model's decoder: towers and connectors."""
    if not is_causal(model) or text_config(model) is model.config:
        return set()
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    text = {module for part in parts for module in part.modules()}
    return {module for module in model.modules() if text.isdisjoint(module.modules())}


def _placeholders(model: Any, batch: object) -> torch.Tensor | None:
    """Returns a mask of the tokens whose embeddings an image's vectors replace."""
    token = getattr(getattr(model, "config", None), "image_token_id", None)
    ids = token_ids(batch) if has_images(batch) else None
    return None if token is None or ids is None else ids.eq(token)


def compared_positions(model: Any, values: torch.Tensor, batch: object) -> torch.Tensor:
    """Returns a mask of the outputs that count as loss.

    It leaves out padding, and an image's placeholders, whose logits nothing trains or reads. Of an
    exchange, only the positions that predict the reply count.
    """
    mask, placeholders = unpadded_positions(values, batch), _placeholders(model, batch)
    if isinstance(batch, Exchange):
        mask = torch.zeros_like(mask)
        mask[:, batch.reply_start - 1 : -1] = True
    elif placeholders is not None and placeholders.shape == mask.shape:
        mask = mask & ~placeholders.to(mask.device)
    return mask


@contextmanager
def image_vectors(model: Any, batch: object) -> Iterator[list[torch.Tensor]]:
    """Gives a list that receives what the tower hands to the decoder, as this batch is run."""
    found: list[torch.Tensor] = []
    mask, own_pass = _placeholders(model, batch), getcurrent()

    def note(_: nn.Module, __: object, arguments: dict[str, Any]) -> None:
        embeddings: Any = arguments.get("inputs_embeds")
        # A streamed model runs several passes in turn, and each has such a hook.
        is_own = getcurrent() is own_pass and embeddings is not None
        if is_own and mask is not None and embeddings.shape[:2] == mask.shape:
            found.append(embeddings[mask.to(embeddings.device)].float().cpu())

    decoder = None if mask is None else model.get_decoder()
    with decoder.register_forward_pre_hook(note, with_kwargs=True) if decoder else nullcontext():
        yield found
