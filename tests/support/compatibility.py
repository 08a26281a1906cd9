"""The calls that wrote `tests/fixtures/release-0.3.0`, and helpers to compare their outputs.

This module uses only public interfaces, so that it also runs against that release. Tests repeat
each call on the current code, so a change to a call invalidates its fixture.
"""

import json
from pathlib import Path

import onnx
import safetensors

import edgeadapt
from runtime_fixtures import CLASSES, generate_images
from support.datasets import write_class_directories, write_images

RELEASE_DIRECTORY = Path(__file__).resolve().parents[1] / "fixtures" / "release-0.3.0"
# The output of `train_rbn_model`.
TRAINED_MODEL = RELEASE_DIRECTORY / "trained"
# Inputs, which edgeadapt did not write.
INITIAL_MODEL = RELEASE_DIRECTORY / "inputs" / "resnet"
ONNX_MODEL = RELEASE_DIRECTORY / "inputs" / "source.onnx"
VIDEO = RELEASE_DIRECTORY / "inputs" / "lamps.mp4"

BUNDLE_NAMES = ("crop", "onnx-source", "partial-head", "rbn")
REGIONS = {
    "frame": {"width": 64, "height": 32},
    "regions": [
        {"name": "left", "x": 0, "y": 0, "width": 32, "height": 32},
        {"name": "right", "x": 32, "y": 0, "width": 32, "height": 32},
    ],
}


def train_rbn_model(directory, initial_model=INITIAL_MODEL):
    """Train `initial_model` with RBN blocks into `directory/trained`, and return the result."""
    data = write_class_directories(directory / "source-images", dict.fromkeys(CLASSES, 10))
    return edgeadapt.train(
        data, initial_model, out=directory / "trained", rbn=True, epochs=2, batch=8, device="cpu"
    )


def fit_bundle(name, directory, inputs_directory=RELEASE_DIRECTORY / "inputs"):
    """Write the bundle `name`, one of BUNDLE_NAMES, into `directory/name`; return the result."""
    support = directory / f"{name}-shots"
    shot_counts = dict.fromkeys(CLASSES, 2)
    options = {"model": inputs_directory / "resnet", "method": "lccs"}
    if name == "crop":
        # Also produces every optional part of `private/`: frames, validation and a label issue.
        shot_counts = dict.fromkeys(CLASSES, 7)
        write_images(support / CLASSES[0], generate_images(1, 1, seed=3))
        frames = [image for index in range(3) for image in generate_images(index, 3, seed=4)]
        validation = write_class_directories(
            directory / "validation", dict.fromkeys(CLASSES, 2), seed=5
        )
        options |= {
            "method": "auto",
            "crop": (4, 2, 24, 28),
            "unlabelled": write_images(directory / "frames", frames),
            "teacher": "none",
            "validation": validation,
        }
    elif name == "onnx-source":
        options["model"] = inputs_directory / "source.onnx"
    elif name == "partial-head":
        # Two classes without shots and one new class need the source, shot and novelty heads.
        shot_counts = {CLASSES[0]: 3, CLASSES[1]: 0, CLASSES[2]: 0, "yellow beacon": 3}
    else:
        options["model"] = inputs_directory.parent / "trained"
    write_class_directories(support, shot_counts, seed=2)
    return edgeadapt.fit(support, out=directory / name, device="cpu", **options)


def collect_workspace(output_directory, model):
    """Collect REGIONS of VIDEO, with a validation split and the predictions of `model`."""
    output_directory.mkdir()
    regions_path = output_directory / "regions.json"
    regions_path.write_text(json.dumps(REGIONS))
    options = {"count": 6, "validation": 6, "teacher": "none", "device": "cpu"}
    return edgeadapt.collect(VIDEO, output_directory, regions=regions_path, model=model, **options)


def list_files(directory):
    """Return the relative POSIX path of every file below `directory`, sorted."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def list_key_paths(document, prefix=""):
    """Return the dotted path of every key in a JSON document. A list's items share its path."""
    key_paths = set()
    if isinstance(document, list):
        for item in document:
            key_paths |= list_key_paths(item, prefix)
    elif isinstance(document, dict):
        for key, value in document.items():
            key_paths |= {prefix + key} | list_key_paths(value, f"{prefix}{key}.")
    return key_paths


def read_schema(path):
    """Return every name that a JSON, safetensors or ONNX file stores, and none of its values."""
    if path.suffix == ".json":
        return list_key_paths(json.loads(path.read_bytes()))
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "np") as file:
            tensor_names = file.keys()
            slices = {name: file.get_slice(name) for name in tensor_names}
            metadata = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
            return list_key_paths(metadata) | {
                f"{name}: {item.get_dtype()}, rank {len(item.get_shape())}"
                for name, item in slices.items()
            }
    if path.suffix == ".onnx":
        model = onnx.load(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        metadata["edgeadapt.info"] = json.loads(metadata["edgeadapt.info"])
        return {
            *list_key_paths(metadata),
            f"IR version {model.ir_version}",
            # The version is left out: the release wrote opset 17, and new models have opset 18.
            f"opset domains {[item.domain for item in model.opset_import]}",
            f"inputs {[item.name for item in model.graph.input]}",
            f"outputs {[item.name for item in model.graph.output]}",
        }
    return set()
