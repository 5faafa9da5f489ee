"""The checks and measurements of `tools.doctor`."""
