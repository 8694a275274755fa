"""`fewbits generate`: run a model, streaming."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fewbits.cli import options, running
from fewbits.cli.render.terminal import print_json, print_piece
from fewbits.errors import InputError
from fewbits.utils.files import read_stream
from fewbits.utils.limits import TEXT_CHARACTERS


def generate(
    model: running.Model,
    prompt: Annotated[
        str | None,
        Argument(
            metavar="[PROMPT]",
            help="A chat model answers it, and a base model continues it. Without it, or with "
            "-, it is read from stdin.",
        ),
    ] = None,
    max_new_tokens: running.MaxNewTokens = 256,
    *,
    image: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="An image to show a vision-language model. It can be repeated."
        ),
    ] = None,
    sampling: running.Sampling,
    draft: running.Draft = "auto",
    loading: running.Loading,
    as_json: options.Json = False,
) -> None:
    """Stream a model's reply to a prompt. Decoding is greedy unless an option asks for sampling.

    A model that is not quantized runs as it is, unless an option gives a format.
    """
    if prompt is None and sys.stdin.isatty():
        raise InputError("there is no prompt; give it after the model, or pipe it in")
    if prompt is None or prompt == "-":
        prompt = read_stream(sys.stdin.buffer, "stdin", TEXT_CHARACTERS).rstrip("\n")
    if not prompt.strip():
        raise InputError("the prompt is empty; give some text")
    settings, pictures = sampling.settings(max_new_tokens), []
    if image:
        from fewbits.checkpoints.images import read_image

        pictures = [*map(read_image, image)]

    from fewbits.cli.runnable import Runnable
    from fewbits.runtime.chat import prompt_ids
    from fewbits.runtime.engine import Limits
    from fewbits.runtime.images import with_images
    from fewbits.runtime.timed_reply import reply

    # The vision tower runs in torch, and the decoder is loaded with it.
    with Runnable(model, draft, loading, uses_cache=not pictures) as runnable:
        longest, tokenizer = runnable.longest_context, runnable.tokenizer
        ids = prompt_ids(tokenizer, prompt, longest)
        if shown := [*map(runnable.show, pictures)]:
            ids = prompt_ids(tokenizer, prompt, longest, shown)
        engine = runnable.engine(Limits())
        settings = replace(settings, is_reply=bool(tokenizer.chat_template))
        job, steps = reply(
            engine, with_images(ids, shown), settings, None if as_json else print_piece
        )
        count = len(job.ids)
        rate = len(steps) / sum(steps) if sum(steps) else None
        path = runnable.path
    if as_json:
        print_json({"text": job.text, "tokens": count, "tokens_per_second": rate, "path": path})
        return
    print()
    speed = "" if rate is None else f", {rate:.1f} per second"
    is_cut = count == max_new_tokens and job.finish_reason == "length"
    cut = "; --max-new-tokens allows more" if is_cut else ""
    print(f"{count} tokens{speed} ({path}){cut}", file=sys.stderr)
