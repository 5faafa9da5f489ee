"""The suites of `tools.benchmark`."""
