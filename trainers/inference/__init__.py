"""Using a model without training it: sampling answers, scoring continuations, and running a reward model."""
