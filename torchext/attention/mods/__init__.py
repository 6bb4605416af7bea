"""score_mod and mask_mod: from Python, to a program, to C++ or back to PyTorch."""
