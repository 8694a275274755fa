"""Runs a graph of steps and generates with it. It imports neither torch nor transformers."""
