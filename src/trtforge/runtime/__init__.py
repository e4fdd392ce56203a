"""Loading and running a built model. Nothing here imports PyTorch, ONNX or DVC."""
