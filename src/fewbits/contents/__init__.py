"""What a checkpoint of any format holds, as plain data. Nothing here imports torch."""
