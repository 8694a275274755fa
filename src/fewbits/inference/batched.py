"""Runs inputs of several lengths through an encoder at once, and gives each its own output."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fewbits.execution.batches import run, text_config
from fewbits.inference.adapter import skips_padding
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.fusion.layer_runs import with_replaced
from fewbits.inference.fusion.ragged import LENGTHS

Tokens = Mapping[str, list[int]]  # one input's `input_ids`, and any `token_type_ids`

# The most positions that a call may have for each real token. Where the layers skip the padding,
# it costs only embeddings and masks.
_MOST_PADDED, _MOST_SKIPPED = 1.25, 3
_PROBE_TOKENS = 16


class BatchedModel:
    """A model's body takes a padded batch, and any head then takes each input alone.

    A head's kernels would otherwise be chosen by the size of the batch, and some heads find the
    last token by a padding id that the config lacks. The constructor runs the model.

    is_batched: False if each input needs a call of its own.
    """

    def __init__(self, model: Any, has_head: bool) -> None:
        self._model = model
        # An unknown head may pass its body arguments of its own.
        is_parted = has_head and architecture_of(model.base_model) is not None
        self._body = model.base_model if is_parted else model
        self._most_positions = _MOST_SKIPPED if skips_padding(model) else _MOST_PADDED
        self.is_batched = (is_parted or not has_head) and self._keeps_inputs_apart()

    def _keeps_inputs_apart(self) -> bool:
        """Tells whether an input's states stay the same when its padding and neighbour change.

        They do not if a convolution ignores the mask, or if activations share a scale across rows.
        """
        ids = torch.arange(4 * _PROBE_TOKENS).view(2, 2, -1) % text_config(self._model).vocab_size
        real = _PROBE_TOKENS // 4
        ids[1, 0, :real] = ids[0, 0, :real]
        first, second = (
            self._call({"input_ids": each}, [real, _PROBE_TOKENS]).last_hidden_state[0, :real]
            for each in ids
        )
        return torch.equal(first, second)

    @torch.no_grad()
    def _call(self, batch: dict[str, torch.Tensor], lengths: list[int]) -> Any:
        if min(lengths) < max(lengths):
            mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
            batch = batch | {"attention_mask": mask.long()}
        token = LENGTHS.set(lengths)
        try:
            return run(self._body, batch)
        finally:
            LENGTHS.reset(token)

    def outputs(self, inputs: Sequence[Tokens]) -> list[Any]:
        """Returns the model's output for each input, as for a batch of one."""
        outputs = {}
        for group in self._groups(lengths := [len(each["input_ids"]) for each in inputs]):
            output = self._call(_padded([inputs[i] for i in group]), [lengths[i] for i in group])
            for row, index in enumerate(group):
                own = _row_of(output, row, lengths[index]) if len(group) > 1 else output
                is_whole = self._body is self._model
                outputs[index] = own if is_whole else self._through_head(inputs[index], own)
        return [outputs[index] for index in range(len(inputs))]

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yields the indices of inputs whose lengths are close enough for one call."""
        group, tokens = list[int](), 0
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            size = lengths[index]
            is_close = size * (len(group) + 1) <= self._most_positions * (tokens + size)
            if group and not (self.is_batched and is_close):
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += size
        yield group

    @torch.no_grad()
    def _through_head(self, tokens: Tokens, output: Any) -> Any:
        """Calls the whole model, with a body that only returns this output."""
        path = f"{self._model.base_model_prefix}.forward"
        model = with_replaced(self._model, path, lambda *_, **__: output)
        batch = _padded([tokens])
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        return run(model, batch, **{"logits_to_keep": 1} if model.can_generate() else {})


def _padded(inputs: list[Tokens]) -> dict[str, torch.Tensor]:
    longest = max(len(each["input_ids"]) for each in inputs)
    return {
        name: torch.tensor([each[name] + [0] * (longest - len(each[name])) for each in inputs])
        for name in inputs[0]
    }


def _row_of(output: Any, row: int, length: int) -> Any:
    fields = {"last_hidden_state": output.last_hidden_state[row : row + 1, :length]}
    if (pooled := output.get("pooler_output")) is not None:
        fields["pooler_output"] = pooled[row : row + 1]
    return type(output)(**fields)
