"""Whole models: converting, measuring, saving and loading."""
