"""What a program's graphs run on: TensorRT, or ONNX Runtime."""
