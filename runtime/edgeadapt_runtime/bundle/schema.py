"""The fixed names of the bundle format: its version, files, graph tensors and metadata keys."""

from pathlib import Path

from edgeadapt_runtime.errors import BundleError

FORMAT_VERSION = 3
FORMAT_KEY = "edgeadapt.format"
INFO_KEY = "edgeadapt.info"

DEFAULT_BUNDLE = "adapted"
MANIFEST_FILE = "manifest.json"

INPUT_NAME = "image"
SCORES_OUTPUT_NAME = "scores"
STATISTICS_OUTPUT_NAME = "statistics"

PRECISIONS = ("auto", "fp32", "fp16", "int8")
PRECISION_HELP = "The variant to run. auto selects the fastest on this machine."
# File names by variant. There are two int8 variants, because CPU kernels need unsigned
# activations and TensorRT needs signed ones.
MODEL_FILES = {
    "fp32": "model.onnx",
    "fp16": "model.fp16.onnx",
    "int8": "model.int8.onnx",
    "int8-trt": "model.int8-trt.onnx",
}
ENGINE_FILES = {name: f"model.{name}.engine" for name in ("fp32", "fp16", "int8-trt")}


def get_precision(variant_name: str) -> str:
    """Return the precision of a variant, such as "int8" for "int8-trt"."""
    return variant_name.partition("-")[0]


def check_format_version(version: int, path: Path) -> None:
    """Raise `BundleError` if `path` has a newer format `version` than this release supports."""
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{path} has bundle format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade edgeadapt or its runtime."
        )


def create_damaged_bundle_error(path: Path, problem: str) -> BundleError:
    """Return the error for a corrupt bundle file. `problem` is a predicate, like "is missing"."""
    return BundleError(
        f"Damaged bundle: {path} {problem}. Copy the whole bundle again, or recreate it with "
        "`edgeadapt fit` and `edgeadapt export`."
    )
