"""Measuring a model: its held-out loss, its scores on tasks, and its answers to held-out prompts."""
