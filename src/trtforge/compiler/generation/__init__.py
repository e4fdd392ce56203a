"""The graphs of a model that generates."""
