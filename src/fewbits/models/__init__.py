"""Loading whole models from files, and saving and exporting them."""
