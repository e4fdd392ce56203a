"""The driver of a model that generates, with its steps on the host and on the GPU."""
