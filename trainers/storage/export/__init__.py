"""Writing a Hugging Face model folder, and pushing folders to the Hub."""
