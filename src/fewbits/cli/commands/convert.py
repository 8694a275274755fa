"""`fewbits convert`: the same values, in another kind of file."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from fewbits.cli import options
from fewbits.cli.command_line import public_command
from fewbits.cli.render.terminal import print_json, printable, quiet_libraries
from fewbits.errors import InputError
from fewbits.numeric.budgets import format_size

_NOTABLE_GROWTH = 1.05


def convert(
    command: Context,
    source: Annotated[str, Argument(metavar="SOURCE", help=options.MODEL_HELP)],
    out: options.Output,
    to: Annotated[str | None, Option(metavar="KIND", help=options.KIND_HELP)] = None,
    like: options.Like = None,
    requantize: Annotated[
        bool,
        Option(
            "--requantize", help="Round again any tensor that the new file cannot hold exactly."
        ),
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Export a model for another runtime, or import one into fewbits, without changing a value."""
    from fewbits.checkpoints.inspection import listing_of
    from fewbits.checkpoints.sources import check_source, located, weight_bytes
    from fewbits.cli.render.listing import as_document, print_summary
    from fewbits.cli.render.runtimes import print_commands

    if to is None and like is None:
        raise BadParameter(f"give the kind of file: {', '.join(options.KINDS)}", param_hint="--to")
    kind, output = options.output_kind(to, like), Path(out)
    if kind == "gguf" and out.endswith(("/", os.sep)):
        raise InputError(
            f"convert writes a GGUF as a file; name one, as in {output / 'model.gguf'}"
        )
    like = options.like_source(like, output)
    options.check_output(output, kind, overwrite, source)
    check_source(source := located(source))

    from fewbits.workflows import convert as workflow
    from fewbits.workflows.targets import target_for

    with quiet_libraries():
        target = target_for(kind, like)
        line = public_command(command, source, like)
        changes = workflow.convert(source, target, output, requantize, overwrite, line)

    listing = listing_of(str(output))
    if as_json:
        changed = [
            vars(each) | {"before": str(each.before), "after": str(each.after)} for each in changes
        ]
        facts = {"source": source, "output": str(output), "requantized": changed}
        facts["kept"] = [entry._asdict() for entry in target.kept]
        print_json(facts | as_document(listing, False))
        return
    print_summary(f"{source} → {output}", listing)
    if kind in ("gguf", "compressed-tensors", "mlx"):
        before = weight_bytes(source)
        if weight_bytes(output) > _NOTABLE_GROWTH * before:
            print(
                f"It grew from {format_size(before)}, since {kind} has fewer formats. "
                f"`fewbits quantize --to {kind}` keeps to those, and takes --size."
            )
    if changes:
        worst = max(changes, key=lambda change: change.error)
        note = (
            f"{len(changes)} tensors were rounded again. {worst.name} changed most, by "
            f"{worst.error:.1%}, from {worst.before} to {worst.after}; "
            "`fewbits compare` gives the loss."
        )
        print(printable(note))
    else:
        print("No other value changed." if target.kept else "No value changed.")
    print_commands(output)
