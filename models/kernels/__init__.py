"""The kernels of attention, the delta rule and experts. `backends.py` has the table that attention is chosen from."""
