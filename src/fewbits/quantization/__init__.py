"""Quantizing a whole model: calibration, the GPTQ pass, and mixed precision."""
