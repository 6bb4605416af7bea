"""Quantised formats, and the ops that convert to and from them."""
