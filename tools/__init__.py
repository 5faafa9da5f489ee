"""The commands beside training, one module each."""

import trainers  # noqa: F401 (it keeps the working folder's modules from hiding ours)
