"""What `fewbits inspect` and `fewbits convert` print about a checkpoint."""

from rich.table import Table

from fewbits.checkpoints.inspection import Group, by_role, head_prefixes, role_of
from fewbits.cli.render.terminal import console, printable, short_types, table
from fewbits.contents.listing import Listed, Listing
from fewbits.numeric.budgets import format_size

_MULTIPLIED = "weights", "embeddings"
_MOST_NAMED = 4
_RUNTIME = "the runtime chooses"


def _bits_per_value(size: int, elements: int) -> float | None:
    return 8 * size / elements if elements else None


def _parameter_totals(groups: list[Group]) -> tuple[int, int]:
    """Returns the bytes and the number of the parameters, without indices and other buffers."""
    own = [group for group in groups if group.role in (*_MULTIPLIED, "norms and biases")]
    return sum(group.bytes for group in own), sum(group.elements for group in own)


def _facts(tensor: Listed, role: str) -> dict[str, object]:
    is_multiplied = role in _MULTIPLIED
    return {
        "role": role,
        "storage": tensor.storage,
        "granularity": tensor.granularity,
        "scaling": [part._asdict() for part in tensor.parts],
        "compute": (tensor.compute or _RUNTIME) if is_multiplied else None,
        "accumulate": (tensor.accumulate or _RUNTIME) if is_multiplied else None,
    }


def as_document(listing: Listing, with_tensors: bool) -> dict[str, object]:
    def sizes(size: int, elements: int) -> dict[str, object]:
        bits = _bits_per_value(size, elements)
        return {"elements": elements, "bytes": size, "bits_per_weight": bits}

    groups = by_role(listing)
    roles = [
        _facts(g.like, g.role) | {"tensors": g.tensors} | sizes(g.bytes, g.elements) for g in groups
    ]
    document = {"kind": listing.kind, **sizes(*_parameter_totals(groups)), "roles": roles}
    document["bytes"] = sum(group.bytes for group in groups)
    if with_tensors:
        document["tensors"] = [
            {"name": t.name, "shape": t.shape} | _facts(t, role_of(t)) | sizes(t.bytes, t.elements)
            for t in listing.tensors
        ]
    return document | {"notes": _notes(listing)}


def _notes(listing: Listing) -> list[str]:
    notes = [*listing.notes]
    if prefixes := tuple(head_prefixes(tensor.name for tensor in listing.tensors)):
        size = format_size(sum(t.bytes for t in listing.tensors if t.name.startswith(prefixes)))
        names = ", ".join(f"{prefix}*" for prefix in prefixes[:_MOST_NAMED])
        notes.append(
            f"Prediction heads ({names}) take {size} of the total, and serve only as drafts."
        )
    if refused := [tensor for tensor in listing.tensors if tensor.refusal]:
        types = ", ".join(dict.fromkeys(tensor.storage for tensor in refused))
        # In GGUF, the type itself is the cause.
        cause = "" if listing.kind == "gguf" else f": {refused[0].name} {refused[0].refusal}"
        notes.append(f"fewbits cannot load {types}{cause}.")
    return notes


def _granularity(tensor: Listed) -> str:
    per = tensor.granularity
    return "-" if per == "none" else per.removeprefix("g")


def _roles(groups: list[Group]) -> Table:
    headers = "Role", "Storage", "Scaling", "Per", "Tensors", "Bits", "Size"
    rows = table(*headers, right=(4, 5, 6))
    for group in groups:
        like, bits = group.like, _bits_per_value(group.bytes, group.elements)
        scaling = "\n".join(f"{part.kind}: {part.dtype}, in {part.where}" for part in like.parts)
        never = "none: labels, not amounts" if group.role in ("indices", "masks") else "none"
        cells = group.role, like.storage, scaling or never, _granularity(like), str(group.tensors)
        sizes = "-" if bits is None else f"{bits:.2f}", format_size(group.bytes)
        rows.add_row(*(short_types(printable(cell)) for cell in cells), *sizes)
    return rows


def _arithmetic(groups: list[Group]) -> Table:
    kinds: dict[tuple[str, str], dict[str, None]] = {}
    for group in (group for group in groups if group.role in _MULTIPLIED):
        like = group.like
        types = like.compute or _RUNTIME, like.accumulate or _RUNTIME
        kinds.setdefault(types, {})[f"{like.storage} {group.role}"] = None
    rows = table("Multiplying by", "Compute", "Accumulation")
    for types, which in kinds.items():
        label = "any" if len(kinds) == 1 else ", ".join(which)
        rows.add_row(*(short_types(printable(cell)) for cell in (label, *types)))
    return rows


def print_summary(title: str, listing: Listing) -> None:
    groups, screen = by_role(listing), console()
    size, values = _parameter_totals(groups)
    screen.print(printable(f"{title} ({listing.kind})"), style="bold", end="\n\n")
    screen.print(_roles(groups), end="\n")
    if any(group.role in _MULTIPLIED for group in groups):
        screen.print("", _arithmetic(groups), sep="\n")
    total = f"The tensors take {format_size(sum(group.bytes for group in groups))}."
    if values:
        total += f" {values:,} weights take {8 * size / values:.2f} bits each, with any scales."
    screen.print(printable("\n".join(["", total, *_notes(listing)])))


def print_tensors(listing: Listing) -> None:
    """Prints plain lines, since rich takes seconds to lay out a table of thousands of rows."""
    rows = [("Tensor", "Role", "Shape", "Storage", "Per", "Bits", "Bytes")]
    for t in listing.tensors:
        shape, bits = "x".join(map(str, t.shape)) or "-", _bits_per_value(t.bytes, t.elements)
        name = printable(t.name).replace("\n", r"\n")
        cells = name, role_of(t), shape, short_types(t.storage), _granularity(t)
        rows.append((*cells, f"{bits or 0:.2f}", str(t.bytes)))
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")
