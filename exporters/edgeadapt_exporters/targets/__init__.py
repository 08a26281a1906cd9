"""Deployment targets: the serving-only bundle, TensorRT engines, Triton and DeepStream."""
