"""Vision towers, with their projectors. Each file here defines those of one kind of vision-language model."""
