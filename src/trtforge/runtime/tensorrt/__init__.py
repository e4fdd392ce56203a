"""TensorRT itself: its library, a loaded engine, and its execution contexts."""
