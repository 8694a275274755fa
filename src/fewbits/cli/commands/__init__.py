"""One file for each command. Each checks its options and then calls a workflow."""
