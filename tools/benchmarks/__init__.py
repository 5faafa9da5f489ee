"""The suites of `horizonlm benchmark`. Each suite's module has a function `run(options, scratch)`."""
