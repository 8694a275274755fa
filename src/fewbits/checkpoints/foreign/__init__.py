"""One file for each foreign format. None imports torch, so that `inspect` starts quickly."""
