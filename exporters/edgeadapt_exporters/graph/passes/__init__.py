"""ONNX graph rewrites, one per module. Each modifies an `onnx_ir.Graph` in place."""
