"""Compare the Node example, and common resize functions, with the runtime on real images.

python benchmarks/other_languages.py

Run `npm ci` in examples/node first. Each source model is deployed without adaptation.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import edgeadapt
from edgeadapt_exporters.targets.publish import publish_bundle
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.decoding import read_image
from shared_data import DATA_DIRECTORY, MODELS_DIRECTORY, write_image_folder

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "node" / "classify.js"
IMAGES_PER_DIRECTORY = 60
TEST_DIRECTORIES = {
    "parking-a": ["parking/b/test", "office31/webcam"],
    "karoo-source": ["cameras/karoo-b02/test", "office31/webcam"],
}
RESIZE_FUNCTIONS = {
    "OpenCV area": lambda image, size: cv2.resize(image, size, interpolation=cv2.INTER_AREA),
    "OpenCV linear": lambda image, size: cv2.resize(image, size, interpolation=cv2.INTER_LINEAR),
    "OpenCV cubic": lambda image, size: cv2.resize(image, size, interpolation=cv2.INTER_CUBIC),
    "Pillow bilinear": lambda image, size: Image.fromarray(image).resize(size, Image.BILINEAR),
}


def sample_images(relative_directory: str) -> list[Path]:
    paths = sorted((DATA_DIRECTORY / relative_directory).glob("*/*"))
    return paths[:: len(paths) // IMAGES_PER_DIRECTORY][:IMAGES_PER_DIRECTORY]


def compare_clients(model_name: str, directory: Path) -> None:
    """Print each client's score differences. The last image is the generated test image."""
    paths = [path for name in TEST_DIRECTORIES[model_name] for path in sample_images(name)]
    # Shots of a single class adapt nothing.
    shots = write_image_folder({paths[0].parent.name: paths[:2]}, directory / "shots")
    model = MODELS_DIRECTORY / model_name
    edgeadapt.fit(shots, model, out=directory / "adapted", method="lccs", device="cpu")
    deploy = directory / "deploy"
    publish_bundle(directory / "adapted", deploy=deploy)
    paths += [*sorted(DATA_DIRECTORY.glob("formats/exif/*.jpg")), deploy / "test-image.png"]
    config = json.loads((deploy / "preprocessing.json").read_text())
    size = (config["width"], config["height"])
    classifier = Classifier(deploy, color="rgb", backend="cpu")
    expected = np.array([classifier.predict(path).scores for path in paths])
    lines = subprocess.check_output(["node", EXAMPLE, deploy, *paths]).splitlines()
    scores = {"Node example": [json.loads(line)["scores"] for line in lines]}
    for name, resize in RESIZE_FUNCTIONS.items():
        scores[name] = [classifier.predict(resize(read_image(path), size)).scores for path in paths]
    for name, actual in scores.items():
        differences = np.abs(actual - expected).max(axis=1)
        changed_count = (np.argmax(actual, axis=1) != expected.argmax(axis=1))[:-1].sum()
        print(
            f"{model_name}, {name}: {changed_count} of {len(paths) - 1} labels differ, scores by "
            f"up to {differences[:-1].max():.3f}, and by {differences[-1]:.3f} on the test image"
        )


if __name__ == "__main__":
    for model_name in TEST_DIRECTORIES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_clients(model_name, Path(temporary_directory))
