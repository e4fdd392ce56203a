"""Measurement of speed."""
