"""One module for each contender. Each runs in a process of its own, on the job file that it is given."""
