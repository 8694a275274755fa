"""What torch's own operators do with a packed tensor."""
