"""The commands beside training, one module each."""
