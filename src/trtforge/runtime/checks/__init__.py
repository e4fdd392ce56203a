"""The checks that an engine is intact, and that it is right on this GPU and under load."""
