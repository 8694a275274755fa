"""Matrix products: which kernel runs, and their gradients."""
