"""Describes a model's own prediction head, or Gemma 4's assistant, as steps."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fewbits.algorithms.methods import quantize
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.graphs import emit_embeddings, rotaries_of
from fewbits.inference.fusion.reader import NotCoveredError, Reader, Steps, Watched
from fewbits.inference.fusion.sublayers import Sink, Source, copy, write
from fewbits.modules.carried import CARRIED_FORMAT, carried_of
from fewbits.modules.plan import settle_arithmetic
from fewbits.modules.prediction_heads import LAYOUTS, head_skeleton, whole_head
from fewbits.numeric.recipes import Recipe
from fewbits.runtime.graph import Graph
from fewbits.runtime.prediction import Predictor, Vocabulary
from fewbits.runtime.steps import Attend, Buffer, Elementwise, Host, Operand, Project, Step
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import as_weight, exact_values, stacked

# A tokenizer numbers its commonest tokens first, and its special ones last. A head guesses among
# these in 4 bits, since reading the model's whole head can take half of a step.
_COMMONEST, _LAST = 32768 - 1024, 1024
_SHORTLIST_FORMAT = "int4:g32"
_OWN_KEYS = "prediction head"
RUNNING_HEADS = [name for name, layout in LAYOUTS.items() if len(layout.kinds) == 1]


def has_head(model: Any) -> bool:
    config = model.config.get_text_config()
    if not (carried_of(model) and config.model_type in RUNNING_HEADS):
        return False
    return bool(whole_head(carried_of(model), head_skeleton(config), config, 0))


def _as_weight(values: Tensor, graph: Graph, like: Any) -> Tensor:
    """Returns a packed tensor that multiplies in int8 if the model's layers do."""
    linears = (x.linear for step in graph.body if isinstance(step, Project) for x in step.targets)
    recipe = Recipe(compute="auto" if any(x.int8_options for x in linears) else None)
    arithmetic = settle_arithmetic(recipe, values.format, like.device)
    return as_weight(values.to(like.device), like.dtype, arithmetic)  # type: ignore[arg-type]


def _loaded_head(model: Any, body: Any, graph: Graph) -> Any:
    """Returns a body whose one layer is the model's first prediction head."""
    head, carried = head_skeleton(body.config), carried_of(model)
    layer = head.layers[0]
    tensors = whole_head(carried, head, body.config, 0)
    del layer.embed_tokens, layer.shared_head_head  # Checkpoints repeat the model's own there.
    for (ref, _), names in tensors.items():
        path, module, attribute = vars(ref.places[0]).values()
        if path in ("embed_tokens", "shared_head_head"):
            continue
        values = stacked([carried[name] for name in names], ref.parameter.shape)
        if isinstance(values, Tensor):
            ref.set(_as_weight(values, graph, body))
        elif isinstance(ref.parameter, nn.Parameter):
            ref.set(values.to(body.device, body.dtype).contiguous())
        else:
            setattr(module, attribute, values.to(body.device, torch.float32))
    if layer.shared_head_norm.weight.is_meta:
        layer.shared_head_norm = body.norm
    return head


def _layers_of(body: Any, target: Coverage, lenders: dict[str, int] | None = None) -> Coverage:
    architecture: Any = architecture_of(body)
    own = Coverage(body, architecture, target.reader.storage, Watched(), False, lenders)
    stateful = (x.module.reason for x in own.steps.main if isinstance(x, Host) and x.is_stateful)
    if reason := next(iter([*own.reasons.values(), *stateful]), None):
        raise NotCoveredError(reason)
    return own


def _joined_input(target: Coverage, state: Buffer, norms: Iterable[Any]) -> tuple[Steps, Buffer]:
    """Puts a token's embedding and the hidden state before it side by side."""
    reader, embedded = target.reader, Buffer("embedded", state.width)
    reader.steps, both = Steps(), Buffer("embedding and state", 2 * state.width)
    emit_embeddings(target, embedded, True)
    for part, column, norm in zip((embedded, state), (0, state.width), norms, strict=True):
        reader.add(Elementwise(Operand(part), Operand(both, column), state.width, norm=norm))
    return reader.steps, both


def own_predictor(model: Any, target: Coverage, graph: Graph) -> Predictor:
    """Raises `NotCoveredError` if the head has no kernels."""
    own = _layers_of(_loaded_head(model, target.body, graph), target)
    reader, layer, hidden = own.reader, own.layers[0], own.hidden
    state = Buffer("state", hidden.width)
    norms = reader.norm(layer, "enorm"), reader.norm(layer, "hnorm")
    reader.steps, both = _joined_input(target, state, norms)
    write(reader, both, reader.linear(layer, "eh_proj"), Sink(hidden))
    # The first token has no hidden state before it, and so no key.
    reader.steps.main += [
        step._replace(layer=_OWN_KEYS, first_key=1) if isinstance(step, Attend) else step
        for step in own.fused[0].main
    ]
    copy(reader, Source(hidden, reader.norm(layer, "shared_head_norm")), Sink(hidden))
    copy(reader, Source(hidden), Sink(state))
    steps = reader.steps.main
    index, attend = next((i, x) for i, x in enumerate(steps) if isinstance(x, Attend))
    if attend.context not in graph.rotaries:
        raise NotCoveredError("the model has no layer like that of its prediction head")
    return Predictor(
        state,
        steps,
        hidden,
        {attend.context: graph.rotaries[attend.context]},
        [*steps[:index], attend._replace(queries=None, output=None)],
        Vocabulary(graph.head, graph.logits),
        _shortlist(reader, model.get_output_embeddings(), hidden, graph, target.body),
    )


def _shortlist(reader: Reader, head: Any, x: Buffer, graph: Graph, body: Any) -> Vocabulary | None:
    size = graph.logits.width
    if size < 2 * (_COMMONEST + _LAST) or type(head) is not nn.Linear or head.bias is not None:
        return None
    tokens = np.r_[:_COMMONEST, size - _LAST : size]
    with torch.no_grad():
        rows = F.embedding(torch.from_numpy(tokens).to(body.device), head.weight)
    weight = _as_weight(quantize(rows, _SHORTLIST_FORMAT), graph, body)
    reader.steps, logits = Steps(), Buffer("shortlist", len(tokens))
    write(reader, x, reader.packed(weight, None, False), Sink(logits))
    return Vocabulary(reader.steps.main, logits, tokens)


class _Clusters(nn.Module):
    """An assistant's head that scores only the tokens of its likeliest clusters."""

    def __init__(self, assistant: Any) -> None:
        super().__init__()
        self.masked, weight = assistant.masked_embedding, assistant.lm_head.weight
        # Rows are slow to pick from a weight that is tiled for the kernels.
        self.rows = quantize(exact_values(weight), CARRIED_FORMAT).to(weight.device, weight.dtype)

    def forward(self, x: torch.Tensor) -> Any:
        return self.masked(x, self.rows)


def assistant_predictor(assistant: Any, target: Coverage) -> Predictor:
    """Raises `NotCoveredError` if the assistant has no kernels, or does not suit the model."""
    if assistant.config.backbone_hidden_size != target.hidden.width:
        raise NotCoveredError("the assistant is made for a model of another width")
    own = _layers_of(assistant.model, target, target.reader.lenders)
    reader, hidden = own.reader, own.hidden
    state = Buffer("state", target.hidden.width)
    reader.steps, both = _joined_input(target, state, (None, None))
    write(reader, both, reader.linear(assistant, "pre_projection"), Sink(hidden))
    reader.steps += own.steps
    copy(reader, Source(hidden, reader.norm(assistant.model, "norm")), Sink(hidden))
    write(reader, hidden, reader.linear(assistant, "post_projection"), Sink(state))
    steps: list[Step] = reader.steps.main
    kept = {x.layer: (x.heads[1:], x.window) for x in target.steps.main if isinstance(x, Attend)}
    if any(kept[x.layer] != (x.heads[1:], x.window) for x in steps if isinstance(x, Attend)):
        raise NotCoveredError("the assistant's heads or windows are not those of the model")

    reader.steps, logits = Steps(), Buffer("head", assistant.lm_head.out_features)
    if assistant.masked_embedding:
        host = reader.host(_Clusters(assistant), "it picks rows of its head")
        reader.add(Host(host, hidden, Operand(logits), logits.width))
    else:
        write(reader, hidden, reader.linear(assistant, "lm_head"), Sink(logits))
    whole = Vocabulary(reader.steps.main, logits)
    return Predictor(state, steps, hidden, rotaries_of(own, steps, False), [], whole)
