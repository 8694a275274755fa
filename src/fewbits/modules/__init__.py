"""Each parameter's role, and what a recipe means for it. Nothing here reads values."""
