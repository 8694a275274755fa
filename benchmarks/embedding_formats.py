"""Measures the size, loss and speed of an embedding model in several formats."""

import json
from pathlib import Path

from processes import python
from tables import print_header, print_row

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FORMATS = "float32", "int8:g128", "int8:channel", "int7:g32", "int6:g32", "iq4:g32"


def main(keep: Path) -> None:
    print_header("Weights", "MB", "Cosine to float32", "Windows of 512 tokens a second")
    for row in json.loads(python("-m", "fewbits", "compare", _MODEL, *_FORMATS, "--json"))["rows"]:
        cells = f"{row['bytes'] / 1e6:.1f}", f"{row['cosine']:.4f}"
        print_row(f"`{row['name']}`", *cells, f"{row['batches_per_second']:.1f}")
