"""The singular values of a model's matrices, and of their change in training."""
