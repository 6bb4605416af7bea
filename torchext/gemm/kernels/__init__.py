"""The records of the GEMM kernels, and of those that prepare their operands."""
