"""Building, loading and running engines. The only package that imports TensorRT or CUDA."""
