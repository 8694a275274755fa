"""The `fewbits` command: its subcommands, and how mistakes and bugs are reported."""

import io
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

import fewbits
from fewbits.cli.options import with_groups
from fewbits.cli.render.terminal import complain
from fewbits.errors import UserError

_COMMANDS = {
    "quantize": "Make a model smaller and faster, and say what was lost.",
    "compare": "Compare formats by size, loss and speed.",
    "generate": "Stream a model's reply to a prompt.",
    "chat": "Talk with a chat model.",
    "serve": "Serve models through the APIs of OpenAI and Anthropic.",
    "cache": "List or clear the models that are kept for a fast start.",
    "inspect": "Show the formats and sizes in a checkpoint.",
    "estimate": "Estimate the memory that a model needs.",
    "convert": "Convert a model to another kind of file.",
    "show": "Show a dtype's bits and range, and how values round.",
}

_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage"  # Without it, torch warns of the request.
_BUG_NOTE = (
    f"\nThis is a bug in fewbits {fewbits.__version__}, not a mistake of yours. Please report it, "
    "with the command and the text above, in the issue tracker of the repository that you "
    "installed fewbits from."
)


def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Make a model smaller and faster, and see what was lost."""
    if version or context.invoked_subcommand is None:
        print(f"fewbits {fewbits.__version__}" if version else context.get_help())
        raise typer.Exit


def application(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Returns the command with these subcommands. Importing all of them would slow each start."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(overview)
    for name in names:
        command = getattr(import_module(f"fewbits.cli.commands.{name}"), name)
        # `show` takes negative numbers, which look like options.
        settings = {"ignore_unknown_options": name == "show"}
        app.command(short_help=_COMMANDS[name], context_settings=settings)(with_groups(command))
    return app


def main(arguments: list[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a code page, which lacks most characters that a model writes.
        sys.stdout.reconfigure(errors="backslashreplace")
    first = (sys.argv[1:] if arguments is None else arguments)[:1]
    if first in (["quantize"], ["compare"]) and Path(_HUGE_PAGES).exists():
        # Faults on small pages would take a fifth of the time. torch reads this when it is loaded.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    app = application(_COMMANDS.keys() & first or _COMMANDS)
    try:
        return int(app(arguments, prog_name="fewbits", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except Exception as error:
        is_usage = hasattr(error, "format_message")  # typer has no public class for these
        if not (is_usage or _is_a_mistake(error)):
            error.add_note(_BUG_NOTE)
            raise
        if os.environ.get("FEWBITS_DEBUG"):
            raise
        complain(_describe(error))
        return 2 if is_usage else 1


def _is_a_mistake(error: Exception) -> bool:
    phrases = "out of memory", "can't allocate memory"  # On a CPU, torch has no class for these.
    is_out_of_memory = isinstance(error, RuntimeError) and any(x in str(error) for x in phrases)
    return is_out_of_memory or isinstance(error, UserError | OSError | MemoryError)


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):
        return f"{error.format_message().rstrip('.')}. See --help.".replace("?.", "?")
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror.lower()}"
    return str(error) or "there is not enough memory"
