"""ONNX to ONNX at a lower precision, and emulation of that precision on a CPU."""
