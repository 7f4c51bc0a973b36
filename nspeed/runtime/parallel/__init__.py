"""Tensor parallelism: rank 0 runs the model as usual, and every other MPI rank mirrors its native programs."""
