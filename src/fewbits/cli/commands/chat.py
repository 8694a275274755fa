"""`fewbits chat`: a conversation in the terminal."""

import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from fewbits.cli import running
from fewbits.cli.render.reply import ReplyPrinter
from fewbits.cli.render.terminal import complain
from fewbits.errors import InputError

_HELP = (
    "Ctrl-C stops a reply. End a line with \\ to go on. /image FILE shows an image with the next "
    "message. /think off and /think on switch a model's reasoning. /reset forgets the "
    "conversation, and /exit or Ctrl-D leaves. // starts a message with a slash."
)
_NO_REASONING = "this model's chat template has no reasoning to switch"
_TOKENS = 1024
_COMMAND = re.compile(r"/(\?|[a-z][\w-]*)(?=\s|$)")  # A path, such as /etc/hosts, is no command.


def chat(
    model: running.Model,
    system: running.System = None,
    context: running.Context = None,
    max_new_tokens: running.MaxNewTokens = None,
    *,
    think: running.Think = None,
    sampling: running.Sampling,
    draft: running.Draft = "auto",
    loading: running.Loading,
) -> None:
    """Talk with a chat model. Decoding is greedy unless an option asks for sampling.

    When the context fills, the oldest exchanges are forgotten, and the system prompt stays. A
    model that is not quantized runs as it is, unless an option gives a format.
    """
    settings = sampling.settings(max_new_tokens or _TOKENS)

    from fewbits.cli.runnable import Runnable
    from fewbits.inference.tool_calls import TemplateParser
    from fewbits.runtime.chat import usable_context
    from fewbits.runtime.chat_requests import ChatFormat
    from fewbits.runtime.conversation import Conversation, require_chat
    from fewbits.runtime.engine import Limits

    with Runnable(model, draft, loading) as runnable:
        context, tokenizer = usable_context(runnable.longest_context, context), runnable.tokenizer
        require_chat(format := ChatFormat(tokenizer, TemplateParser), system, context)
        if format.reasons and not max_new_tokens:
            settings = sampling.settings(running.REASONING_TOKENS)
        conversation = Conversation(runnable.engine(Limits(context)), format, system, settings)
        conversation.thinks = think
        for message in _messages():
            if (command := message.strip().lower()) in ("/exit", "/quit"):
                return
            if command in ("/help", "/?"):
                _note(_HELP)
                continue
            if command == "/reset":
                conversation.reset()
                _note("the conversation is forgotten")
                continue
            if command.split() in (["/think", "on"], ["/think", "off"]):
                conversation.thinks = command.endswith("on")
                _note(f"reasoning is {command.split()[1]}" if format.reasons else _NO_REASONING)
                continue
            if (unknown := _COMMAND.match(command)) and unknown[0] == "/image":
                from fewbits.checkpoints.images import read_image

                with _going_on_after_mistakes():
                    picture = read_image(path := _path_in(message.strip()[unknown.end() :]))
                    conversation.images.append(runnable.show(picture))
                    _note(f"{path.name} goes with your next message")
                continue
            if unknown:
                complain(
                    f"{command:.40} is an unknown command; there are /image, /think on, /think "
                    "off, /reset, /help and /exit. To send it to the model, start it with "
                    f"/{unknown[0]}"
                )
                continue
            if message.startswith("//") and _COMMAND.match(command, 1):
                message = message[1:]
            with _going_on_after_mistakes():
                with _noting_interrupts() as is_interrupted:
                    cut = conversation.say(message, ReplyPrinter(), _note, is_interrupted)
                print("\n", flush=True)
                if cut:
                    _note(cut)


def _path_in(text: str) -> Path:
    """Reads a path as it is typed, or as a terminal quotes one that is dragged into it."""
    if not (text := text.strip()):
        raise InputError("/image needs a file, as in /image photo.jpg")
    with suppress(ValueError):  # A name may hold a lone quote.
        if not Path(text).exists() and len(words := shlex.split(text)) == 1:
            text = words[0]
    return Path.home() / text[2:] if text.startswith("~/") else Path(text)


@contextmanager
def _going_on_after_mistakes() -> Iterator[None]:
    """A user at a terminal can try again, but piped messages depend on those before them."""
    try:
        yield
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        complain(error)


def _note(text: str) -> None:
    complain(text, "note")


def _messages() -> Iterator[str]:
    """Yields what the user types, or each line that is piped in."""
    is_typed = sys.stdin.isatty()
    lines: list[str] = []
    if is_typed:
        with suppress(ImportError):  # Some builds of Python lack it.
            import readline  # noqa: F401  # Importing it gives `input` line editing and history.
        print(_HELP, file=sys.stderr)
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_typed else "")
        except EOFError:
            print(end="\n" * is_typed)
            return
        except UnicodeDecodeError:
            raise InputError("the input is not UTF-8 text") from None
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print("\n/exit or Ctrl-D leaves.")
            lines = []
            continue
        line = line.removeprefix("\ufeff").removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines), []
            if message.strip():
                yield message


@contextmanager
def _noting_interrupts() -> Iterator[Callable[[], bool]]:
    """Makes the first Ctrl-C wait for the end of a pass, so that the cache stays whole."""
    pressed = Event()

    def note(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    before = signal.signal(signal.SIGINT, note)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, before)
