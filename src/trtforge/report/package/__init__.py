"""Engines as they are deployed."""
