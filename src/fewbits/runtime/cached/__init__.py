"""Keeps compiled models in files, from which a command starts without torch or transformers."""
