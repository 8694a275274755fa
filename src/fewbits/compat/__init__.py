"""Every private name of another library that fewbits rests on.

tests/compat has a test for each, which names it when a new release of that library changes it.
"""
