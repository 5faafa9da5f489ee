"""What `tools.plan` knows of hardware, and what it works out for a config."""
