"""The loop of a model that generates, on the host and on the GPU."""
