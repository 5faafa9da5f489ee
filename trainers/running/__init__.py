"""The parts of the loop: its data, its progress, what stops it, evaluation, and what it writes."""
