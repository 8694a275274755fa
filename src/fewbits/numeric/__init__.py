"""Dtypes, formats and recipes as plain values. Nothing here imports torch."""
