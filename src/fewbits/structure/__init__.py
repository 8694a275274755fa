"""What the parameters of any module are for. This reads no values."""
