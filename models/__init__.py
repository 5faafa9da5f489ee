"""The decoder, its attention back ends, and Hugging Face weights in and out."""
