"""`fewbits generate`: run a model, streaming."""

import sys
from typing import Annotated

from typer import Argument, Option

from fewbits.cli import options
from fewbits.cli.render.terminal import print_json, printable, quiet_libraries, track
from fewbits.errors import InputError
from fewbits.numeric.choices import as_method


def generate(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")],
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="A chat model answers it; any other continues it.")
    ],
    max_new_tokens: Annotated[
        int, Option(min=1, metavar="N", help="The most tokens to write.")
    ] = 256,
    temperature: Annotated[
        float | None,
        Option(min=0, metavar="T", help="Sample at this temperature; 0 does not sample."),
    ] = None,
    top_k: Annotated[
        int | None, Option(min=0, metavar="K", help="Sample from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(
            min=0, max=1, metavar="P", help="Sample from the likeliest tokens that add up to P."
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63, metavar="N", help="Makes sampling repeat.")
    ] = None,
    weights: options.Weights = None,
    embeddings: options.Embeddings = None,
    compute: options.Compute = None,
    accumulate: options.Accumulate = None,
    activations: options.Activations = None,
    kv_cache: options.KvCache = None,
    recipe_file: options.RecipeFile = None,
    method: options.Method = "search",
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Run a model, streaming. It takes the likeliest token unless an option says to sample.

    A model that is not quantized runs as it is, unless an option gives a format.
    """
    from fewbits.checkpoints.sources import check_source, is_gguf, located

    storage = {"weights": weights, "embeddings": embeddings, "activations": activations}
    recipe = options.build_recipe(
        recipe_file, compute=compute, accumulate=accumulate, kv_cache=kv_cache, **storage
    )
    method = as_method(method)
    if not prompt.strip():
        raise InputError("the prompt is empty; give some text")
    check_source(model := located(model))

    import torch

    from fewbits.checkpoints.tokenizers import load_tokenizer
    from fewbits.inference import chat
    from fewbits.inference.fused_forward import describe_path
    from fewbits.io import load
    from fewbits.workflows.quantize_model import quantize_model

    tuning = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling: dict[str, object] = {}
    if temperature != 0 and any(value is not None for value in tuning.values()):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        sampling = {"do_sample": True, "generator": generator, **tuning}
    with quiet_libraries():
        config = load.load_config(model)
        chat.require_language_model(config, model)
        tokenizer = load_tokenizer(model)
        ids = chat.prompt_ids(tokenizer, prompt, config)
        changes_more = any([recipe_file, accumulate, *storage.values()])
        if not load.is_quantized(config):
            loaded = load.load_model(model, device, kv_cache=kv_cache)
            if changes_more or compute:
                quantize_model(loaded, recipe, method, track=track)
        elif changes_more:
            raise InputError(
                f"{model} is already quantized; only --compute and --kv-cache can change"
            )
        else:
            # llama.cpp rounds activations to 8 bits too, so a GGUF file loses no more by it here.
            compute = compute or ("auto" if is_gguf(model) else None)
            loaded = load.load_model(model, device, compute, kv_cache=kv_cache)
        on_text = None if as_json else lambda text: print(printable(text), end="", flush=True)
        reply = chat.reply(loaded, tokenizer, ids, max_new_tokens, on_text, **sampling)
    if as_json:
        print_json(vars(reply) | {"path": describe_path(loaded)})
        return
    print()
    speed = "" if reply.tokens_per_second is None else f", {reply.tokens_per_second:.1f} a second"
    cut = "; --max-new-tokens allows more" if reply.tokens == max_new_tokens else ""
    print(f"{reply.tokens} tokens{speed} ({describe_path(loaded)}){cut}", file=sys.stderr)
