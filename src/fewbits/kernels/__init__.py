"""The reference, CPU and Triton back ends, and the storage that they work on."""
