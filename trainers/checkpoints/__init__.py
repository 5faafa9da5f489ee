"""Checkpoints: their format, saving in the background, retention, copies, and resuming."""
