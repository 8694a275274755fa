"""The back ends, and the storage that they work on."""
