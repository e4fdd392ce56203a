"""Judging and timing the whole of a program that the user's `call` runs."""
