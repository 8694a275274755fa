"""The interface of a kind of file to save a model as, and the kinds that are folders."""
