"""Test data and helpers that do not import torch."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import edgeadapt_runtime  # noqa: F401 (disables telemetry before a test imports ONNX Runtime)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SHARED_DIRECTORY = Path(os.environ.get("EDGEADAPT_SHARED", REPOSITORY_ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason=f"needs the data in {SHARED_DIRECTORY}"
)

CLASSES = ["red lamp", "green lamp", "blue lamp"]
IMAGE_SIZE = 32

# Bundles that released versions wrote. They test backward compatibility, so never regenerate them.
BUNDLES_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "bundles"
FORMAT_1_BUNDLE = BUNDLES_DIRECTORY / "format-1"
FORMAT_2_BUNDLE = BUNDLES_DIRECTORY / "format-2"

# RGB frames, and the scores that PyTorch computed for them with the model of FORMAT_1_BUNDLE.
_reference = json.loads((BUNDLES_DIRECTORY / "format-1-scores.json").read_text())
FRAMES = np.uint8(_reference["frames"]).repeat(8, 1).repeat(8, 2)
FORMAT_1_SCORES = np.float32(_reference["scores"])


def generate_images(class_index, count, seed=0, size=IMAGE_SIZE):
    """Return block noise with a class-specific tint: uint8 RGB, shape (count, size, size, 3)."""
    rng = np.random.default_rng([class_index, seed])
    images = rng.integers(0, 130, (count, size // 4, size // 4, 3)).repeat(4, 1).repeat(4, 2)
    tint = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1)][class_index]
    return (images + 120 * np.array(tint)).astype(np.uint8)


def run_python(code, *arguments, **options):
    """Run `code` in a new interpreter and return the `CompletedProcess`, with text output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def read_directory_contents(directory):
    """Return the bytes of every file below `directory`, keyed by relative POSIX path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def encode_image(image, image_format="PNG", **options):
    """Return a Pillow image as encoded bytes. `options` are passed to `Image.save`."""
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()
