"""The two orders in which a tensor's bytes can lie."""

import enum


class StorageLayout(enum.Enum):
    packed = "packed"  # portable: what is saved, and what crosses devices
    tiled = "tiled"  # the order that this machine's kernel wants

    def __repr__(self) -> str:
        return f"fewbits.{self.name}"

    def __str__(self) -> str:
        return self.name


packed = StorageLayout.packed
tiled = StorageLayout.tiled
