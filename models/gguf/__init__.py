"""GGUF export for llama.cpp. `families.py` has what depends on the family, and `splitting.py` on the tokenizer."""
