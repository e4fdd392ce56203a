"""From a model to an ONNX graph, and from files to samples."""
