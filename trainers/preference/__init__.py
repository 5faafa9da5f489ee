"""The parts of DPO: its losses, the reference's weights, and its precomputed scores."""
