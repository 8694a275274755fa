"""Choosing codes. Nothing here knows how they are packed or multiplied."""
