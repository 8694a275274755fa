"""`fewbits cache`: the models that `generate`, `chat` and `serve` keep for their next start."""

from datetime import datetime
from typing import Annotated

from typer import Argument

from fewbits.cli import options
from fewbits.cli.render.terminal import console, print_json, printable, table
from fewbits.errors import InputError
from fewbits.numeric.budgets import format_size


def cache(
    action: Annotated[
        str, Argument(metavar="[list|clear]", help="List the entries, or remove them all.")
    ] = "list",
    as_json: options.Json = False,
) -> None:
    """List or clear the models that generate, chat and serve keep for their next start.

    FEWBITS_CACHE names another folder, or is "off". FEWBITS_CACHE_SIZE sets the limit, above which
    the entries that were used longest ago are removed.
    """
    from fewbits.runtime.cached.folder import FOLDER_VARIABLE, ModelCache

    if action not in ("list", "clear"):
        raise InputError(f"the cache's actions are list and clear, not {action!r}")
    if (found := ModelCache.from_environment()) is None:
        raise InputError(f"the cache is off; unset {FOLDER_VARIABLE}, or name a folder in it")
    listed = found.entries()
    entries = [
        {
            "model": each.label and each.label.source,
            "options": each.label and each.label.options,
            "bytes": each.nbytes,
            "last_use": f"{datetime.fromtimestamp(each.last_use):%Y-%m-%d %H:%M}",
            "file": str(each.path),
        }
        for each in listed
    ]
    total = sum(each.nbytes for each in listed)
    if action == "clear":
        found.clear()
    if as_json:
        place = {"folder": str(found.folder), "limit": found.limit, "bytes": total}
        print_json(place | {"removed" if action == "clear" else "entries": entries})
        return
    if action == "list" and listed:
        shown = table("Model", "Options", "Size", "Last used", right=(2,))
        for each, entry in zip(listed, entries, strict=True):
            names = each.label[:2] if each.label else ("(damaged)", "")
            shown.add_row(*map(printable, (*names, format_size(each.nbytes), entry["last_use"])))
        console().print(shown)
    count = f"{len(listed)} model{'s' * (len(listed) != 1)}, {format_size(total)}"
    if action == "clear":
        print(printable(f"Removed {count}, from {found.folder}"))
    else:
        print(printable(f"{count} of at most {format_size(found.limit)}, in {found.folder}"))
