"""A training run. Start at `lifecycle.py`, which goes through its stages, and then read `loop.py`."""
