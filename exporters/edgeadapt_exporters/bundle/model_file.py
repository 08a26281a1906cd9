"""Write an ONNX file that ends with its own metadata and checksum."""

import hashlib
from pathlib import Path

import onnx

from edgeadapt_runtime.bundle.checksum import CHECKSUM_KEY, CHECKSUM_LENGTH, LENGTH_DIGITS
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import INFO_KEY


def write_model_file(model: onnx.ModelProto, metadata: ModelMetadata, path: Path) -> str:
    """Write `model` with a trailer that the runtime can read without an ONNX parser.

    Args:
        model: The model to write. Its existing metadata entries are removed in place.
        metadata: Labels, preprocessing and reference data to store in the trailer.
        path: Output file, which must not exist.

    Returns:
        The hexadecimal SHA-256 checksum that ends the file and covers every byte before it.
    """
    del model.metadata_props[:]
    metadata_json = metadata.to_json()
    # Protobuf merges concatenated messages, so appending a second one guarantees that these two
    # entries are the last bytes of the file.
    trailer = onnx.ModelProto()
    trailer.metadata_props.add(key=INFO_KEY, value=metadata_json)
    metadata_length = str(len(metadata_json)).zfill(LENGTH_DIGITS)
    trailer.metadata_props.add(key=CHECKSUM_KEY, value=metadata_length + "0" * CHECKSUM_LENGTH)
    content = model.SerializeToString() + trailer.SerializeToString()[:-CHECKSUM_LENGTH]
    checksum = hashlib.sha256(content).hexdigest()
    with path.open("xb") as file:
        file.writelines([content, checksum.encode()])
    return checksum
