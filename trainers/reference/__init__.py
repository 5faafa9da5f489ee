"""DPO's reference: where its weights come from, and its precomputed scores."""
