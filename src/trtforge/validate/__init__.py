"""Comparison with the reference."""
