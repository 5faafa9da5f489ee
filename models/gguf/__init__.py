"""A model as llama.cpp reads it. What is particular to a family is in `families.py`, and to a tokenizer in
`splitting.py`."""
