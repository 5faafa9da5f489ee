"""Updates made from the model's own answers."""
