"""The singular values of a model's matrices, and of their change in training."""

ONE_CORE_A_WORKER = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""The analysis runs with these environment variables, which must be set before NumPy is imported."""
