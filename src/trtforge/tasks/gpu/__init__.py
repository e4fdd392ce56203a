"""The tasks' postprocessing on the GPU. Each task's NumPy form is its reference."""
