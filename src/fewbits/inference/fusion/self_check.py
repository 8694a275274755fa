"""Compares fused steps with transformers' own code on a few tokens, before they are first used.

A release of transformers can change what a layer computes without changing any name that the table
of architectures reads. Both sides run on a copy of the modules that shares their weights. The copy
has no hooks, and multiplies in floats, so that a difference cannot hide in int8's rounding.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fewbits.compat.introspection import parameter_table
from fewbits.compat.model_internals import detached_copy, submodule_table
from fewbits.inference.fusion.architectures import Noise, architecture_of
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.reader import NotCoveredError, Storage, Watched
from fewbits.inference.fusion.shells import with_shell
from fewbits.inference.kv_cache import Call
from fewbits.numeric.arithmetic import PLAIN
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.program import Core
from fewbits.runtime.runner import Chunk, GraphRunner
from fewbits.runtime.store import Store
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import as_weight

_TOKENS = 5
_WINDOW = 3  # so short that it hides some of the tokens
_TOLERANCE = 2e-3  # The order of float32 sums alone can cost a trained model a tenth of this.
_TOLERANCE_IN_16_BITS = 0.1


class DiffersError(NotCoveredError):
    """The steps do not compute what this release of transformers does."""


def classes_in(model: nn.Module) -> tuple[type, ...]:
    """Returns what a check's outcome depends on."""
    return tuple(map(type, model.modules()))


def _plain_copy(module: nn.Module, configs: dict[int, Any], copies: dict[Any, Any]) -> Any:
    """Returns a copy without hooks that multiplies in floats. `configs` replace others by id."""
    other = copies[module] = detached_copy(module)
    other.training = False
    if architecture_of(module):
        vars(other).pop("forward", None)
    if config := configs.get(id(vars(module).get("config"))):
        other.config = config
    children, parameters = submodule_table(other), parameter_table(other)
    children.update(
        {n: _plain_copy(m, configs, copies) for n, m in children.items() if m is not None}
    )
    for name, weight in parameters.items():
        if isinstance(weight, Tensor):
            parameters[name] = as_weight(weight, weight.dtype, PLAIN)
    return other


def _copies(model: Any, body: Any) -> tuple[Any, Any]:
    """Returns plain copies of a model and of the body in it."""
    inner = copy.copy(body.config)
    outer = copy.copy(model.config)
    architecture = architecture_of(body)
    if architecture and architecture.decoder and getattr(inner, "sliding_window", None):
        inner.sliding_window = _WINDOW
    vars(outer).update({name: inner for name, x in vars(outer).items() if x is body.config})
    copies: dict[Any, Any] = {}
    other = _plain_copy(model, {id(model.config): outer, id(body.config): inner}, copies)
    return other, copies[body]


@contextmanager
def _without_advice() -> Iterator[None]:
    """transformers would tell the user to install kernels for layers that only this check runs."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(errors_only := lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        logger.removeFilter(errors_only)


def _require_agreement(results: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> None:
    try:
        with torch.no_grad(), _without_advice():
            expected, actual = results()
    except Exception as error:  # A new release may have changed any argument.
        raise DiffersError(f"the fused layers could not be checked: {error!r}") from error
    tolerance = _TOLERANCE if expected.itemsize >= 4 else _TOLERANCE_IN_16_BITS
    expected = expected.cpu().float()
    difference = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    if difference > tolerance:  # A NaN of the model's own is reported where it shows.
        raise DiffersError(
            f"the fused layers differ from this release of transformers by {difference:.1e}"
        )


def _values(output: Any) -> torch.Tensor:
    return torch.cat([x.flatten() for x in output[:2] if isinstance(x, torch.Tensor)])


def check_layers(coverage: Coverage, core: Core) -> None:
    """Checks the body's layers as `model(...)` runs them."""

    def results() -> tuple[torch.Tensor, torch.Tensor]:
        architecture, body = coverage.architecture, _copies(coverage.body, coverage.body)[1]
        generator = torch.Generator().manual_seed(0)  # This leaves torch's global one alone.

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        call = architecture.sample(body, noise) if architecture.sample else _sample(coverage, noise)
        fused = with_shell(Coverage(body, architecture, Storage(), Watched()), core)
        return _values(type(body).forward(body, **call)), _values(fused.forward(call))

    _require_agreement(results)


def check_graph(model: Any, body: Any, runner_of: Callable[[Any, Any], GraphRunner]) -> None:
    """Checks the logits of the whole model, as the engine computes them."""

    def results() -> tuple[torch.Tensor, torch.Tensor]:
        other, other_body = _copies(model, body)
        call, runner = _tokens(body.config, True), runner_of(other, other_body)
        tokens, store = call["input_ids"][0].tolist(), Store(runner)
        first = int(call["position_ids"][0, 0])
        store.open(sequence := CachedSequence(tokens, first + len(tokens)), 0)
        store.reserve(sequence, len(tokens))
        actual = runner.run([Chunk(sequence, tokens, len(tokens), False)], store.places, first)
        call = {k: v.to(body.device) if isinstance(v, torch.Tensor) else v for k, v in call.items()}
        return other(**call).logits[0], torch.from_numpy(actual)

    _require_agreement(results)


def _tokens(config: Any, are_late: bool) -> Call:
    longest = getattr(config, "max_position_embeddings", None) or _TOKENS
    steps = torch.arange(min(_TOKENS, longest), device="cpu")[None]
    call: Call = {"input_ids": (37 * steps + 11) % config.vocab_size, "use_cache": False}
    if are_late:  # Some architectures scale what comes late in a sequence.
        call["position_ids"] = steps + longest - steps.shape[1]
    return call | {"return_dict": True}


def _sample(coverage: Coverage, noise: Noise) -> Call:
    width = coverage.hidden.width
    call = _tokens(coverage.body.config, bool(coverage.architecture.decoder))
    if coverage.steps.on_encoder_states:
        call["encoder_hidden_states"] = noise(1, _TOKENS + 1, width)
    return call
