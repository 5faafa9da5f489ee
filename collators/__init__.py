"""The host side of training: sources, chat rendering, masks, packing and the Grain pipeline."""
