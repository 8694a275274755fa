"""Gets a sequence's logits from the model's own `generate`, which any model has."""

from typing import Any

import torch
import transformers
from greenlet import getcurrent, greenlet

from fewbits.modules.stand_ins import with_attributes


class GeneratingForward:
    """Takes a whole prompt, and then a token at a time. Use it on one thread, without gradients.

    `generate` runs in a greenlet, which pauses wherever a token is to be chosen.
    """

    cache, keeps_tensors_to_itself = None, False

    def __init__(self, model: Any, most_tokens: int) -> None:
        own = model.generation_config
        # The engine applies the model's own settings itself.
        settings = transformers.GenerationConfig(
            max_new_tokens=most_tokens,
            decoder_start_token_id=own.decoder_start_token_id,
            bos_token_id=own.bos_token_id,
        )
        self._model = with_attributes(model, {"generation_config": settings})
        self._running: greenlet | None = None

    def read(self, tokens: list[int], every: bool = False) -> torch.Tensor:
        logits: torch.Tensor
        if self._running is not None:
            logits = self._running.switch(tokens[0])
            return logits
        ids = torch.tensor([tokens], device=self._model.device)
        earlier = [self._model(input_ids=ids).logits[0, :-1].float().cpu()] if every else []
        self._running = greenlet(self._model.generate)
        logits = self._running.switch(
            input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=[_hand_over]
        )
        return torch.cat([*earlier, logits])


def _hand_over(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    caller: Any = getcurrent().parent
    token = caller.switch(logits.cpu())
    return torch.full_like(logits, -torch.inf).index_fill_(1, logits.new_tensor([token]).long(), 0)
