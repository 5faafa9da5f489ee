"""What a run reads: its models, tokenizer and data, opened and checked, and its held-out rows."""
