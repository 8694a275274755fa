"""What `fewbits estimate` prints."""

from typing import Any

from fewbits.cli.render.terminal import console, in_words, printable, short_types, table
from fewbits.numeric.budgets import format_size


def print_estimate(facts: dict[str, Any], longest: int | None, default_note: str | None) -> None:
    screen, rows = console(), table("Role", "Type", "Size", right=(2,))
    for share in facts["roles"]:
        rows.add_row(share["role"], short_types(share["type"]), format_size(share["bytes"]))
    rows.add_row("Total", "", format_size(facts["bytes"]), style="bold")
    title = f"{facts['model']}: {facts['parameters']:,} parameters"
    notes = ["The cache and the activations are estimated only for causal language models."]
    if facts["context"]:
        doing = {None: "running", "full": "training", "lora": "training adapters"}
        title += f", {doing[facts['training']]} on {facts['batch']:,} x {facts['context']:,} tokens"
        gigaflops = facts["flops_per_token"] / 1e9
        notes = [f"{gigaflops:.3g} GFLOP per token, at the end of the context."]
    if default_note:
        notes.append(f"The weights are {default_note}.")
    notes.append(f"It runs through the {facts['path']}.")
    notes.append("Python and torch need about 500 MB more.")
    if facts["memory"] is not None:
        within, found = f"Within {format_size(facts['memory'])}", facts["longest_context"]
        limit = ", which is the model's limit" if found == longest else ""
        notes.append(
            f"{within}, the longest context is {found:,} tokens{limit}."
            if found
            else f"{within}, not even one token fits."
        )
    if cost := facts["quantizing"]:
        notes.append(
            f"Quantizing it takes {in_words(cost['seconds'])} on this processor, "
            f"{format_size(cost['memory'])} of memory, and {format_size(cost['disk'])} of disk "
            "beside the original."
        )
    screen.print(printable(title), style="bold", end="\n\n")
    screen.print(rows, "", *notes, sep="\n")
