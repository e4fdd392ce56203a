"""A trained model to checked ONNX."""
