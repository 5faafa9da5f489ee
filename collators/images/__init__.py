"""Images in the data: finding them in rows, reading their files, and preparing them as the model expects."""
