"""The run: where it starts, its loop, what stops it, and what it writes."""
