"""`fewbits estimate`: the memory that a model would take, and the cost of quantizing it."""

from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from fewbits.cli import options
from fewbits.cli.render.estimate import print_estimate
from fewbits.cli.render.terminal import print_json, quiet_libraries
from fewbits.errors import InputError
from fewbits.numeric.budgets import parse_size
from fewbits.numeric.choices import as_effort, as_state

_USUAL_CONTEXT = 2048


def estimate(
    model: options.Model,
    context: Annotated[
        int | None,
        Option(min=1, max=1 << 30, metavar="N", help="Tokens per sequence. Default: 2048."),
    ] = None,
    batch: Annotated[int, Option(min=1, max=1 << 20, metavar="N", help="The batch size.")] = 1,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Also find the longest context that fits, as in 16GB."),
    ] = None,
    train: Annotated[bool, Option("--train", help="Estimate for training with AdamW.")] = False,
    lora: Annotated[
        int | None,
        Option(
            min=1, max=1 << 20, metavar="RANK", help="Train only adapters, on every linear layer."
        ),
    ] = None,
    optimizer_state: Annotated[
        str | None,
        Option(metavar="DTYPE", help="AdamW's state: float32 (the default), bf16, fp8 or int8."),
    ] = None,
    *,
    given: options.RecipeOptions,
    effort: options.EffortName = "normal",
    device: Annotated[
        str, Option(metavar="NAME", help="The device to plan for. It need not be present.")
    ] = "cpu",
    as_json: options.Json = False,
) -> None:
    """Estimate the memory that a model needs, and what quantizing it takes. It reads no weights."""
    from fewbits.checkpoints.sources import check_source, located

    train = train or lora is not None
    if optimizer_state and not train:
        raise InputError("--optimizer-state is for training; add --train")
    if train and given.kv_cache:
        raise InputError("training keeps no KV cache; leave --kv-cache out")
    if train and not lora and (given.weights or given.embeddings or given.recipe_file):
        raise InputError(
            "full training keeps float32 master weights; to freeze packed ones, add --lora 16"
        )
    recipe, chosen_effort = given.recipe(), as_effort(effort)
    state = as_state(optimizer_state or "float32") if train else None
    limit = None if memory is None else parse_size(memory)
    check_source(model := located(model))

    import torch

    from fewbits.models import load
    from fewbits.modules import meta_model
    from fewbits.workflows import memory_estimate
    from fewbits.workflows.model_inputs import writes_text
    from fewbits.workflows.quantizing_cost import usual_cost

    try:
        where = torch.device(device.lower())
    except RuntimeError:
        raise InputError(f"there is no kind of device {device!r}; try cpu or cuda") from None
    with quiet_libraries():
        config = load.load_config(model)
        skeleton, default_note = meta_model.skeleton(config), None
        writes = writes_text(skeleton)
        is_mixed = writes and options.mixes_formats(
            given, chosen_effort.method, where.type in ("cpu", "cuda")
        )
        has_new_weights = given.recipe_file or given.weights or (train and not lora)
        if load.is_quantized(config) and not has_new_weights:
            saved = memory_estimate.as_quantized(load.saved_recipe(model, config, where), model)
            recipe = replace(saved, **given.types)
        else:
            if "weights" not in given.settings:
                recipe = options.with_default_weights(recipe, skeleton, writes)
                if lora or not train:  # Full training packs no weights.
                    mixed = "counted as iq4:g32, whose size `quantize` fills with a better mix"
                    default_note = mixed if is_mixed else options.default_note(recipe, writes)
            recipe = memory_estimate.as_quantize_would(skeleton, recipe)
        carried = memory_estimate.carried_shares(model, skeleton, recipe)
        estimator = memory_estimate.Estimator(skeleton, recipe, where, state, lora, carried)
    if not estimator.is_decoder and (context or memory):
        raise InputError("--context and --memory need a causal language model")
    longest = estimator.longest
    if context and longest and context > longest:
        raise InputError(f"{model} takes {longest} tokens at once; lower --context")
    context = context or min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    shares = estimator.shares(context, batch)
    cost = None
    if not (train or load.is_quantized(config)) and where.type == "cpu":
        cost = usual_cost(skeleton, recipe, chosen_effort, is_mixed, estimator.weight_bytes, writes)
    document = {
        "model": model,
        "parameters": estimator.parameters,
        "context": context if estimator.is_decoder else None,
        "batch": batch,
        "training": ("lora" if lora else "full") if train else None,
        "roles": [*map(asdict, shares)],
        "bytes": sum(share.bytes for share in shares),
        "flops_per_token": estimator.flops(context) if estimator.is_decoder else None,
        "path": estimator.path,
        "quantizing": cost and cost._asdict(),
        "memory": limit,
        "longest_context": None if limit is None else estimator.longest_within(limit, batch),
    }
    if as_json:
        print_json(document)
    else:
        print_estimate(document, longest, default_note)
