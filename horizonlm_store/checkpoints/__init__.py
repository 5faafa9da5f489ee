"""Checkpoints: writing and reading them with Orbax, resuming from them, and copying and deleting them."""
