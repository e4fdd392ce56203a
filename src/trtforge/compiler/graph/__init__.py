"""ONNX graphs: files, edits, repairs, and runs in ONNX Runtime."""
