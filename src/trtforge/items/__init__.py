"""Raw items, such as images, texts and sounds, to arrays. Validation and serving share this code.

So it needs no PyTorch, ONNX or DVC, and transformers only for a processor that it cannot imitate.
"""
