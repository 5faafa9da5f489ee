"""What is done with a stored model or run: sampling, evaluation, spectra and reports."""
