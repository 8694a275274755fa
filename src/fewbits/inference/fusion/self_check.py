"""Compares fused layers with transformers' own code on a few tokens, before they are first used.

A release of transformers can change what a layer computes without changing any name that the table
of architectures reads. Both sides run on a copy of the modules that shares their weights. The copy
has no hooks, and multiplies in float32, so that a difference cannot hide in int8's rounding.
"""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fewbits.compat.model_internals import detached_copy, parameter_table, submodule_table
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.direct import DirectDecoder
from fewbits.inference.fusion.hosted import HostedLayers, fused_parts
from fewbits.inference.fusion.parts import Noise
from fewbits.inference.fusion.reader import Call, NotCoveredError, Storage
from fewbits.kernels.cpu import CpuBackend
from fewbits.numeric.arithmetic import PLAIN
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import as_weight

_TOKENS = 5
_WINDOW = 3  # so short that it hides some of the tokens
_TOLERANCE = 2e-3  # The order of float32 sums alone can cost a trained model a tenth of this.


class _Skipped(nn.Module):
    """Takes the place of a layer that is not fused, and so needs no check."""

    def __init__(self, layer: nn.Module, returns_biases: bool) -> None:
        super().__init__()
        self._returns_biases = returns_biases
        self.attention_type = getattr(layer, "attention_type", None)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, None, None) if self._returns_biases else hidden_states


def noise_maker() -> Noise:
    """Returns a source of random values that leaves torch's global one alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return _error(actual, expected) <= _TOLERANCE


def plain_copy(module: nn.Module, configs: dict[int, Any]) -> Any:
    """Returns a copy without hooks that multiplies in float32. `configs` replace others by id."""
    other = detached_copy(module)
    other.training = False
    if config := configs.get(id(vars(module).get("config"))):
        other.config = config
    children, parameters = submodule_table(other), parameter_table(other)
    children.update({n: plain_copy(m, configs) for n, m in children.items() if m is not None})
    for name, weight in parameters.items():
        if isinstance(weight, Tensor):
            parameters[name] = as_weight(weight, weight.dtype, PLAIN)
    return other


def require_agreement(coverage: Coverage, backend: CpuBackend) -> Any:
    """Raises `NotCoveredError` if the two differ. Returns the class of the body's output."""
    config = copy.copy(coverage.body.config)
    if coverage.architecture.decoder and getattr(config, "sliding_window", None):
        config.sliding_window = _WINDOW
    body = plain_copy(coverage.body, {id(coverage.body.config): config})
    output_class = None
    try:
        with torch.no_grad():
            for expected, actual in _results(coverage, body, backend):
                output_class = type(expected)
                if not agree(actual, expected[0]):
                    error = _error(actual, expected[0])
                    raise NotCoveredError(
                        f"the fused layers differ from this release of transformers by {error:.1e}"
                    )
    except NotCoveredError:
        raise
    except Exception as error:  # A new release may have changed any argument.
        raise NotCoveredError(f"the fused layers could not be checked: {error!r}") from error
    return output_class


def _results(coverage: Coverage, body: Any, backend: CpuBackend) -> Iterator[tuple[Any, Any]]:
    """Yields transformers' output and our hidden states, for each way in which steps can run."""
    noise, architecture = noise_maker(), coverage.architecture
    if coverage.parts:
        for index, parts in fused_parts(
            Coverage(body, architecture, Storage(), {}), backend
        ).items():
            for path in parts.keys() & {part.path for part, _ in coverage.parts.get(index, ())}:
                inputs = parts[path].sample(noise)
                yield [_first(parts[path].module(*inputs))], _first(parts[path](*inputs))
    if not coverage.fused:
        return
    layers = getattr(body, architecture.layers)
    for index in coverage.reasons:
        layers[index] = _Skipped(layers[index], bool(architecture.position_bias))
    call = architecture.sample(body, noise) if architecture.sample else _sample(coverage, noise)
    checked, expected = (
        Coverage(body, architecture, Storage(), {}),
        type(body).forward(body, **call),
    )
    yield expected, HostedLayers(checked, backend).forward([*layers], (), call)[0]
    if checked.whole_body:
        fields = DirectDecoder(checked, backend).forward(call)
        assert fields is not None
        yield expected, fields["last_hidden_state"]


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _sample(coverage: Coverage, noise: Noise) -> Call:
    config, width = coverage.body.config, coverage.hidden.width
    names = inspect.signature(type(coverage.body).forward).parameters
    if "input_ids" not in names:
        mask = noise(1, 1, _TOKENS, _TOKENS).fill_(-torch.inf).triu(2)
        return {"hidden_states": noise(1, _TOKENS, width), "attention_mask": mask}
    longest = getattr(config, "max_position_embeddings", None) or _TOKENS
    steps = torch.arange(min(_TOKENS, longest), device="cpu")[None]
    call: Call = {"input_ids": (37 * steps + 11) % config.vocab_size, "use_cache": False}
    call["return_dict"] = True
    if coverage.architecture.decoder:  # Some architectures scale what comes late in a sequence.
        call["position_ids"] = steps + longest - steps.shape[1]
    if any(each.on_encoder_states for each in coverage.fused.values()):
        call["encoder_hidden_states"] = noise(1, _TOKENS + 1, width)
    return call
