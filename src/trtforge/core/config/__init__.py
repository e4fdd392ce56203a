"""Validated parameters."""
