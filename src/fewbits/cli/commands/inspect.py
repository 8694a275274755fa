"""`fewbits inspect`: the roles, types and scaling of the tensors in any checkpoint."""

from typing import Annotated

from typer import Argument, Option

from fewbits.cli import options
from fewbits.cli.render.terminal import print_json


def inspect(
    path: Annotated[
        str, Argument(metavar="PATH", help=f"{options.MODEL_HELP} Or a safetensors file.")
    ],
    tensors: Annotated[bool, Option("--tensors", help="List each tensor too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the formats, scaling and sizes in a checkpoint. Damage is an error."""
    from fewbits.checkpoints.inspection import listing_of, require_intact
    from fewbits.checkpoints.sources import located
    from fewbits.cli.render.listing import as_document, print_summary, print_tensors

    listing = listing_of(source := located(path))
    require_intact(source)
    if as_json:
        print_json({"path": path} | as_document(listing, tensors))
        return
    print_summary(path, listing)
    if tensors:
        print_tensors(listing)
