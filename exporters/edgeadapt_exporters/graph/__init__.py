"""Conversion of PyTorch models to ONNX, and rewrites of ONNX graphs."""
