"""Running the float model on batches, a layer at a time, on one rank or several."""
