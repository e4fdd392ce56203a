"""The CUDA driver, our own kernels, and the locks that share a GPU between processes."""
