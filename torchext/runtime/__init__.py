"""Compiling, caching and launching kernels. Nothing here knows about any one op."""
