"""`fewbits generate`: run a model, streaming."""

import sys
from typing import Annotated

from typer import Argument, Option

from fewbits.cli import options
from fewbits.cli.terminal import print_json, printable, quiet_libraries, track
from fewbits.numeric.methods import as_method


def generate(
    model: options.Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="A chat model answers it; any other continues it.")
    ],
    max_new_tokens: Annotated[
        int, Option(min=1, metavar="N", help="The most tokens to write.")
    ] = 256,
    weights: options.Weights = None,
    embeddings: options.Embeddings = None,
    compute: options.Compute = None,
    accumulate: options.Accumulate = None,
    activations: options.Activations = None,
    recipe_file: options.RecipeFile = None,
    method: options.Method = "search",
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Run a model, streaming. It always takes the likeliest token.

    A model that is not quantized runs as it is, unless an option gives a format.
    """
    from fewbits.checkpoints.sources import check_source

    storage = {"weights": weights, "embeddings": embeddings, "activations": activations}
    recipe = options.build_recipe(recipe_file, compute=compute, accumulate=accumulate, **storage)
    method = as_method(method)
    if not prompt.strip():
        raise ValueError("the prompt is empty; give some text")
    check_source(model)

    from fewbits.models import folders, generation
    from fewbits.models.conversion import quantize_model

    with quiet_libraries():
        config = folders.load_config(model)
        generation.require_language_model(config, model)
        tokenizer = folders.load_tokenizer(model)
        ids = generation.prompt_ids(tokenizer, prompt, config)
        changes_more = any([recipe_file, accumulate, *storage.values()])
        if not folders.is_quantized(config):
            loaded = folders.load_model(model, device)
            if changes_more or compute:
                quantize_model(loaded, recipe, method, track=track)
        elif changes_more:
            raise ValueError(f"{model} is already quantized; only its --compute can change")
        else:
            loaded = folders.load_model(model, device, compute)
        on_text = None if as_json else lambda text: print(printable(text), end="", flush=True)
        reply = generation.reply(loaded, tokenizer, ids, max_new_tokens, on_text)
    if as_json:
        print_json(vars(reply))
        return
    print()
    speed = "" if reply.tokens_per_second is None else f", {reply.tokens_per_second:.1f} a second"
    cut = "; --max-new-tokens allows more" if reply.tokens == max_new_tokens else ""
    print(f"{reply.tokens} tokens{speed}{cut}", file=sys.stderr)
