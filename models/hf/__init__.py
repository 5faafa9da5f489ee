"""The Hugging Face format: its config, and its safetensors files in and out."""
