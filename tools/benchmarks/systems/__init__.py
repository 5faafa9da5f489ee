"""The systems under test: HorizonLM and its peers. Each module runs as a process of its own, on a job file."""
