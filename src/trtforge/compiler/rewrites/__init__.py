"""Other ways to compute the same outputs, which TensorRT may run faster. `auto` measures them."""
