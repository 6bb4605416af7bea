"""Attention over a paged KV cache, and writing to one."""
