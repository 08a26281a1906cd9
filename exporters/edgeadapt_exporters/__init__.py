"""Convert a PyTorch model to a bundle: ONNX export, quantization, validation and deployment."""

# Imported for its side effect: it disables telemetry before ONNX Runtime is imported.
import edgeadapt_runtime  # noqa: F401
