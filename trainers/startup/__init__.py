"""All that comes before the first update: opening the inputs, finding where to start, checks and the summary."""
