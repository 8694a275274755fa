"""Prints Markdown tables."""


def print_header(*columns: str) -> None:
    """Starts a table. The blank line keeps it apart from whatever was printed before."""
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ratio(ours: float, theirs: float, lower_is_better: bool = False) -> str:
    """Formats our figure over the peer's, in bold if the peer is ahead."""
    value = round(ours / theirs, 2)
    is_behind = value > 1 if lower_is_better else value < 1
    return f"**{value:.2f}x**" if is_behind else f"{value:.2f}x"


def rate(value: float) -> str:
    """Formats tokens a second with about three digits."""
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"
