"""The table of how each role is stored, scaled, multiplied and summed."""

from collections import Counter
from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.text import Text

from fewbits.cli.render.terminal import short_types, table
from fewbits.evaluation.size_breakdown import CARRIED, Packed
from fewbits.gguf.file.layouts import TYPES
from fewbits.numeric.budgets import format_size
from fewbits.numeric.formats import RESIDUAL_DTYPE, Format
from fewbits.workflows.outcome import Outcome

_MOST_ROWS = 2  # of one role. A budget mixes more formats than a screen has room for.


def _scaling(format: Format) -> str:
    if not format.is_scaled:
        return "none"
    if format.has_trellis:
        return f"{format.scale_dtype} per row and column"
    rows, columns = format.block
    per = columns if columns and rows == 1 else format.granularity
    zero_point = ", zero point" if format.asymmetric else ", minimum" if format.offset else ""
    levels = ", 2 levels" if format.double_quant or format.has_super_blocks else ""
    return f"{format.scale_dtype} per {per}{zero_point}{levels}"


def _storage(format: Format, kind: str) -> str:
    """Names the stored type. A GGUF file's users know it by llama.cpp's name."""
    name = TYPES[format].name if kind == "gguf" and format in TYPES else str(format.dtype)
    return short_types(name) + f"+{RESIDUAL_DTYPE}/{format.residual}" * bool(format.residual)


def _cells(entry: Packed, kind: str) -> tuple[str, ...]:
    unmultiplied = "-" if entry.role == CARRIED else "lookup"
    compute = (entry.compute or unmultiplied).replace("channel", "token").partition(":scale=")[0]
    others = _scaling(entry.format), compute, entry.accumulate or "-"
    return _storage(entry.format, kind), *map(short_types, others)


def _common(cells: Iterable[str]) -> str:
    """Returns what the cells share, such as int8 for int8:g32 and int8:g128."""
    distinct = {*cells}
    stems = {cell.partition(":")[0] for cell in distinct}
    return distinct.pop() if len(distinct) == 1 else stems.pop() if len(stems) == 1 else "mixed"


def mix_in_words(role: str, entries: list[Packed], kind: str) -> str:
    counts = Counter[str]()
    for entry in entries:
        counts[_storage(entry.format, kind)] += entry.elements
    total = counts.total()
    shares = [f"{n / total:.0%} {name}" for name, n in counts.most_common() if 100 * n >= total]
    if rare := [name for name, n in counts.most_common() if 100 * n < total]:
        shares.append(f"and under 1% {'each ' * (len(rare) > 1)}of {', '.join(rare)}")
    return f"The {role} are {', '.join(shares)}."


def roles_table(outcome: Outcome) -> RenderableType:
    rows = table("Role", "Storage", "Scaling", "Compute", "Accumulation", "Size", right=(5,))
    mixes = []
    for role in dict.fromkeys(entry.role for entry in outcome.packed):
        entries, sizes = [x for x in outcome.packed if x.role == role], Counter[tuple[str, ...]]()
        for entry in entries:
            sizes[_cells(entry, outcome.kind)] += entry.bytes
        if len(sizes) > _MOST_ROWS:
            sizes = Counter({tuple(map(_common, zip(*sizes, strict=True))): sizes.total()})
            mixes.append(Text(mix_in_words(role, entries, outcome.kind)))
        for cells, size in sizes.items():
            rows.add_row(role, *cells, format_size(size))
    wide = str(outcome.recipe.activations)
    rows.add_row("activations", wide, "none", wide, "float32", "-")
    cache = outcome.cache_formats.usual if outcome.cache_formats else None
    if outcome.prompt:
        scaling = _scaling(cache).replace("channel", "token") if cache else "none"
        is_integer = cache == Format("int8:token") and outcome.path.startswith("fused")
        sums = ("integers", "int32, then float32") if is_integer else (wide, "float32")
        rows.add_row("KV cache", str(cache.dtype) if cache else wide, scaling, *sums, "-")
        rows.add_row("token ids", "int64", "none", "-", "-", "-")
    return Group(rows, *mixes)
