"""The tensor class, its views and its scales, and casting values to it."""
