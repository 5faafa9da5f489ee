"""The checkpoint format, and finding, copying and pruning checkpoints."""
