"""Validation, timing, and the searches that use both."""
