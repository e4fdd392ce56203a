"""From an ONNX graph to engines: conversions, partitioning, lowering, rewrites and building."""
