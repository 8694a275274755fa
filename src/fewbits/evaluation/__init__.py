"""Measuring a model's loss, speed and size."""
