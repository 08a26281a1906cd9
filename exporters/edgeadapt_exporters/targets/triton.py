"""Add a bundle's fp32 model to a Triton Inference Server model repository."""

import hashlib
import json
import re
import unicodedata
from pathlib import Path

from edgeadapt_exporters.targets.config_files import (
    check_server_directory,
    encode_label_file,
    write_server_directory,
)
from edgeadapt_exporters.targets.preprocessing_description import describe_preprocessing
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import INPUT_NAME, SCORES_OUTPUT_NAME

_CONFIG_FILE = "config.pbtxt"
_MAX_BATCH_SIZE = 16
_INVALID_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
# Starts the comment in the configuration that records the name of the exported bundle.
_BUNDLE_COMMENT = "# Bundle: "


def check_triton_target(fp32_variant: Variant, repository: Path) -> None:
    """Raise the `EdgeAdaptError` that `write_triton_model` would, without writing anything."""
    _encode_labels(fp32_variant.verify())
    check_server_directory(_get_model_directory(fp32_variant, repository), _CONFIG_FILE)


def write_triton_model(fp32_variant: Variant, repository: Path) -> Path:
    """Add or update the model that is named after the bundle directory.

    Args:
        fp32_variant: The bundle's fp32 model.
        repository: The root of the model repository, created if it does not exist.

    Returns:
        The model's directory. Bundles with different names never share one.

    Raises:
        EdgeAdaptError: A class name is unprintable, or the model's directory was not generated.
    """
    metadata = fp32_variant.verify()
    model_directory = _get_model_directory(fp32_variant, repository)
    model_bytes = fp32_variant.path.read_bytes()
    files = {
        f"{_select_version(model_bytes, model_directory)}/model.onnx": model_bytes,
        "labels.txt": _encode_labels(metadata),
    }
    config = _format_bundle_comment(fp32_variant) + _format_config(model_directory.name, metadata)
    write_server_directory(model_directory, _CONFIG_FILE, config, files)
    return model_directory


def _get_bundle_name(fp32_variant: Variant) -> str:
    # macOS may return a name in decomposed form.
    return unicodedata.normalize("NFC", fp32_variant.path.resolve().parent.name)


def _format_bundle_comment(fp32_variant: Variant) -> str:
    return f"{_BUNDLE_COMMENT}{json.dumps(_get_bundle_name(fp32_variant))}\n"


def _get_model_directory(fp32_variant: Variant, repository: Path) -> Path:
    """Sanitize the bundle's name. Append its hash if it is not ASCII or the result is taken."""
    bundle_name = _get_bundle_name(fp32_variant)
    sanitized_name = _INVALID_NAME_CHARACTER.sub("_", bundle_name)
    digest = hashlib.sha256(bundle_name.encode(errors="surrogateescape")).hexdigest()[:8]
    hashed_directory = repository / f"{sanitized_name.strip('_') or 'model'}-{digest}"
    if not bundle_name.isascii() or hashed_directory.exists():
        return hashed_directory
    config_path = repository / sanitized_name / _CONFIG_FILE
    config = config_path.read_text("utf-8", errors="replace") if config_path.is_file() else ""
    is_taken = _BUNDLE_COMMENT in config and _format_bundle_comment(fp32_variant) not in config
    return hashed_directory if is_taken else config_path.parent


def _encode_labels(metadata: ModelMetadata) -> bytes:
    return encode_label_file(metadata.labels, "\n", "Triton")


def _format_config(model_name: str, metadata: ModelMetadata) -> str:
    preprocessing = metadata.preprocessing
    input_dimensions = f"[{preprocessing.height}, {preprocessing.width}, 3]"
    # Triton does not resize images, so the configuration, which clients can query, describes how.
    description = {"color": "rgb", **preprocessing.to_json(), **describe_preprocessing(metadata)}
    preprocessing_json = json.dumps(description)
    return f"""\
name: "{model_name}"
backend: "onnxruntime"
max_batch_size: {_MAX_BATCH_SIZE}
input {{ name: "{INPUT_NAME}" data_type: TYPE_UINT8 dims: {input_dimensions} }}
output {{
  name: "{SCORES_OUTPUT_NAME}"
  data_type: TYPE_FP32
  dims: [{len(metadata.labels)}]
  label_filename: "labels.txt"
}}
dynamic_batching {{}}
parameters {{ key: "preprocessing" value {{ string_value: {json.dumps(preprocessing_json)} }} }}
"""


def _select_version(model_bytes: bytes, model_directory: Path) -> int:
    """Return the highest version if it is this model, else the next: Triton serves the highest."""
    versions = (int(path.name) for path in model_directory.glob("*") if path.name.isdecimal())
    latest_version = max(versions, default=0)
    latest_model = model_directory / str(latest_version) / "model.onnx"
    if latest_model.is_file() and latest_model.read_bytes() == model_bytes:
        return latest_version
    return latest_version + 1
