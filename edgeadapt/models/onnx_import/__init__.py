"""Import a classifier that exists only as an ONNX file as a PyTorch module."""
