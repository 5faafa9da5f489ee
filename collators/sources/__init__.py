"""Data sources, which yield raw rows. `opening.open_source` picks the source for a data set's config."""
