"""One file for each group of the expert layer's small kernels."""
