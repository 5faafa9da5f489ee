"""The reward `math`, in three steps: normalise a text, find its final result, and compare that with the right one."""
