"""Online training: sampling completions from the current weights, scoring them, and comparing them in groups."""
