"""Where rows come from. `opening.open_source` picks the reader."""
