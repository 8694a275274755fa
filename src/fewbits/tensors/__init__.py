"""The tensor class, and what torch does with it."""

from fewbits.tensors import dispatch as dispatch  # registers the class's shortcuts
