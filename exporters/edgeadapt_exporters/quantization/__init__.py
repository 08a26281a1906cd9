"""Convert the fp32 ONNX graph to int8 or fp16.

The loop that accepts a candidate, or retries with more layers in fp32, is in `variant_builder.py`.
"""
