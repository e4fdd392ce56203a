"""Operators that TensorRT lacks or gets wrong, written out in those that it has."""
