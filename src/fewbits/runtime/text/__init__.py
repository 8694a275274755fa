"""Turns text and conversations into tokens, and tokens into text."""
