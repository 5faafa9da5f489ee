"""Storage: run folders, checkpoints and stored models, on a disk, in a bucket or on the Hub.

`export/`, `report.py` and `spectra/` make optional outputs from those, and nothing else in this package imports them.
"""
