"""`fewbits generate`: run a model, streaming."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fewbits.cli import options, running
from fewbits.cli.render.reply import ReplyPrinter
from fewbits.cli.render.terminal import print_json
from fewbits.errors import InputError
from fewbits.runtime.requests import Settings
from fewbits.utils.files import read_stream
from fewbits.utils.limits import TEXT_CHARACTERS

_TOKENS = 256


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
    max_new_tokens: running.MaxNewTokens = None,
    *,
    system: running.System = None,
    think: running.Think = None,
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

    A model's reasoning goes to stderr, and its answer to stdout. A model that is not quantized
    runs as it is, unless an option gives a format.
    """
    if prompt is None and sys.stdin.isatty():
        raise InputError("there is no prompt; give it after the model, or pipe it in")
    if prompt is None or prompt == "-":
        prompt = read_stream(sys.stdin.buffer, "stdin", TEXT_CHARACTERS).rstrip("\n")
    if not prompt.strip():
        raise InputError("the prompt is empty; give some text")
    settings, pictures = sampling.settings(max_new_tokens or _TOKENS), []
    if image:
        from fewbits.checkpoints.images import read_image

        pictures = [*map(read_image, image)]

    from fewbits.cli.runnable import Runnable
    from fewbits.inference.tool_calls import TemplateParser
    from fewbits.runtime.chat import effort_of, opening, prompt_ids, require_room, user_turn
    from fewbits.runtime.chat_requests import ChatFormat, ChatRequest
    from fewbits.runtime.engine import Limits
    from fewbits.runtime.images import Prompt, Shown, with_images
    from fewbits.runtime.timed_reply import reply

    # The vision tower runs in torch, and the decoder is loaded with it.
    with Runnable(model, draft, loading, uses_cache=not pictures) as runnable:
        longest, tokenizer = runnable.longest_context, runnable.tokenizer
        if (system or think is not None) and not tokenizer.chat_template:
            raise InputError(f"{model} has no chat template, so it takes no --system or --think")
        format = ChatFormat(tokenizer, TemplateParser)
        if format.reasons and think is not False and not max_new_tokens:
            settings = sampling.settings(running.REASONING_TOKENS)

        def prepared(shown: list[Shown]) -> tuple[Prompt, Settings]:
            if not tokenizer.chat_template:
                return with_images(prompt_ids(tokenizer, prompt, longest, shown), shown), settings
            messages = [*opening(system), user_turn(prompt, shown)]
            request = ChatRequest(messages, reasoning_effort=effort_of(think), images=shown)
            require_room((found := format.prepare(request, settings))[0].ids, longest)
            return found

        request = prepared([])  # A prompt that is too long is refused before the tower runs.
        request = prepared([*map(runnable.show, pictures)]) if pictures else request
        job, steps = reply(runnable.engine(Limits()), *request, None if as_json else ReplyPrinter())
        count = len(job.ids)
        rate = len(steps) / sum(steps) if sum(steps) else None
        path = runnable.path
    if as_json:
        figures = {"tokens": count, "tokens_per_second": rate, "path": path}
        print_json({"text": job.text, "reasoning": job.reasoning} | figures)
        return
    print()
    speed = "" if rate is None else f", {rate:.1f} per second"
    is_cut = count == settings.max_new_tokens and job.finish_reason == "length"
    cut = "; --max-new-tokens allows more" if is_cut else ""
    print(f"{count} tokens{speed} ({path}){cut}", file=sys.stderr)
