"""The compiled update: what is trainable, the optimizer, the cross-entropy, and how it is fitted into memory."""
