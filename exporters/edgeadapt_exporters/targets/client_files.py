"""The files with which a program in any language serves a deployed model on plain ONNX Runtime."""

import io
import json
import re
from typing import Any

from edgeadapt_exporters.bundle.layout import (
    LABELS_FILE,
    PREPROCESSING_FILE,
    TEST_IMAGE_FILE,
    TEST_SCORES_FILE,
)
from edgeadapt_exporters.targets.preprocessing_description import describe_preprocessing
from edgeadapt_exporters.targets.reference_image import generate_reference_image
from edgeadapt_runtime.bundle.manifest import Variant

SCORE_TOLERANCE = 0.05
# What a reader of lines could split at, strip or fail to decode, and the mark of a quoted name.
_NEEDS_QUOTING = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ud800-\udfff]|^[\s"]|\s$|^$')


def create_client_files(fp32_variant: Variant) -> dict[str, bytes]:
    """Return the content of each of `CLIENT_FILES`, by name."""
    from PIL import Image

    metadata = fp32_variant.verify()
    frame, scores = generate_reference_image(fp32_variant.path, metadata)
    image_file = io.BytesIO()
    Image.fromarray(frame).save(image_file, "PNG")
    test_scores = {
        "model": fp32_variant.path.name,
        "image": TEST_IMAGE_FILE,
        "tolerance": SCORE_TOLERANCE,
        "scores": [round(score, 6) for score in scores.tolist()],
    }
    return {
        LABELS_FILE: "".join(f"{_format_label(label)}\n" for label in metadata.labels).encode(),
        PREPROCESSING_FILE: encode_json(describe_preprocessing(metadata)),
        TEST_IMAGE_FILE: image_file.getvalue(),
        TEST_SCORES_FILE: encode_json(test_scores),
    }


def encode_json(document: dict[str, Any]) -> bytes:
    """Return `document` as the content of an indented, ASCII JSON file."""
    return (json.dumps(document, indent=2) + "\n").encode()


def _format_label(label: str) -> str:
    """Return `label` as one line: unchanged, or as a JSON string if a reader could corrupt it."""
    return json.dumps(label) if _NEEDS_QUOTING.search(label) else label
