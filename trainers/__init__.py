"""Training: the loop, objectives, the compiled step, checkpoints and tracking."""
