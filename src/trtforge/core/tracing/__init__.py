"""Seeing which files a function of the user's touches, whichever library or process does it."""
