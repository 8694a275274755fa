"""The commands, and how a user's mistake is reported."""

import os
from typing import Annotated

import typer

import fewbits
from fewbits.cli import compare, convert, estimate, generate, inspect, quantize, show
from fewbits.cli.terminal import complain

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(quantize.quantize)
app.command()(compare.compare)
app.command()(generate.generate)
app.command()(inspect.inspect)
app.command()(estimate.estimate)
app.command()(convert.convert)
app.command(context_settings={"ignore_unknown_options": True})(show.show)  # for negative values


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Make a model smaller and faster, and see what was lost."""
    if version or context.invoked_subcommand is None:
        print(f"fewbits {fewbits.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    try:
        return int(app(arguments, prog_name="fewbits", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except Exception as error:
        is_usage = hasattr(error, "format_message")  # typer has no public class for these
        if os.environ.get("FEWBITS_DEBUG") or not (is_usage or _is_a_mistake(error)):
            raise
        complain(_describe(error))
        return 2 if is_usage else 1


def _is_a_mistake(error: Exception) -> bool:
    return isinstance(error, ValueError | OSError)


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):
        return f"{error.format_message()} See --help."
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror.lower()}"
    return str(error)
