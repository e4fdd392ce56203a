"""A graph that is written for one sample, rewritten to take a batch, as `vmap` does a function."""
