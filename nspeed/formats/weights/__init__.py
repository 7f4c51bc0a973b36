"""Weight formats as descriptions, each with a NumPy decoder that is the reference for the kernels."""
