"""Opening and checking what a run reads: its models, its tokenizer and its data. Start at `inputs.py`."""
