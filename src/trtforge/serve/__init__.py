"""`trtforge.Predictor`: raw items to answers. It needs no PyTorch, ONNX or DVC."""
