"""What a run reports: its metrics, and the terminal, file and wandb that receive them."""
