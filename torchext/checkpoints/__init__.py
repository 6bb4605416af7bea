"""Quantised models: converting, loading and saving them. docs/quantized.md is the manual."""
