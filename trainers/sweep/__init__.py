"""A sweep: a run for each combination of values, one after another, and a report that compares them."""
