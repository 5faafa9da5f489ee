"""Using a stored model: answering prompts, and assessing it on held-out rows."""
