"""The records of the kernels in csrc/quant/."""
