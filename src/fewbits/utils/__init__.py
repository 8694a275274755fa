"""Files, limits on input, schemas and format versions. Nothing here imports torch."""
