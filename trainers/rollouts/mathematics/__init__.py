"""The reward `math`: one spelling for numbers, the final result of a text, and whether two results are equal."""
