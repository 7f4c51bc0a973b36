"""Tensor parallelism over MPI."""
