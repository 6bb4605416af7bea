"""One record for each of attention's kernels (runtime/kernel.py)."""
