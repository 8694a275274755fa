"""The bytes of a packed tensor, and how they divide into blocks."""
