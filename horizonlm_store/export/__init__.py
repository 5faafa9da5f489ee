"""Exporters, which write a stored model as a Hugging Face folder, a PEFT adapter or a GGUF file, using no device."""
