"""What a run reports as it trains: its progress, its metrics, and the trackers that receive them."""
