"""Measure the time and peak memory of each command at a typical input size and at ten times that.

Where a line has two results, the first is from the command line and the second from Python.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import Image

import edgeadapt
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt_runtime.image.discovery import iter_images
from measurement import EDGEADAPT_EXECUTABLE, measure_command
from shared_data import DATA_DIRECTORY, PACS_DOMAINS, get_domain_paths, sample_support_set

BACKBONE = "mobilenetv3_small_100.lamb_in1k"
PYTHON_FUNCTION_NAMES = {"eval": "evaluate"}
POSITIONAL_OPTIONS = {
    "export": "bundle",
    "eval": "bundle",
    "collect": "source",
    "diagnose": "model",
}
EDGEADAPT_PREDICT_SCRIPT = """
import sys, pathlib
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.discovery import expand_image_paths
from edgeadapt_runtime.inference.batch import predict_files
classifier = Classifier(sys.argv[1])
for result in predict_files(classifier, expand_image_paths([pathlib.Path(sys.argv[2])])):
    result.label
"""
BASELINE_PREDICT_SCRIPT = """
import sys, pathlib, numpy, onnxruntime
from PIL import Image, ImageOps
session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx")
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    image = ImageOps.exif_transpose(Image.open(path)).resize((224, 224), Image.BILINEAR)
    session.run(["scores"], {"image": numpy.asarray(image)[None]})[0].argmax()
"""


def measure_commands(title: str, *commands: tuple[object, ...]) -> list[float]:
    """Run each command, print their resource usage on one line, and return their seconds."""
    usages = [measure_command(*command) for command in commands]
    print(f"{title}:", "; ".join(map(str, usages)), flush=True)
    return [usage.seconds for usage in usages]


def measure_subcommand(
    title: str, subcommand: str, options: Mapping[str, object], include_python: bool = True
) -> None:
    """Measure an edgeadapt subcommand, and its Python function too if `include_python` is set."""
    arguments: list[object] = []
    for name, value in options.items():
        is_positional = name == POSITIONAL_OPTIONS.get(subcommand)
        arguments += [value] if is_positional else [f"--{name}", value]
    commands = [(EDGEADAPT_EXECUTABLE, subcommand, *arguments)]
    if include_python:
        function_name = PYTHON_FUNCTION_NAMES.get(subcommand, subcommand)
        keywords = {
            name: os.fspath(value) if isinstance(value, Path) else value
            for name, value in options.items()
        }
        script = f"import edgeadapt; edgeadapt.{function_name}(**{keywords})"
        commands.append((sys.executable, "-c", script))
    measure_commands(f"{subcommand}, {title}", *commands)


def link_pacs_images(image_count: int, output_directory: Path) -> Path:
    """Create an image folder of symbolic links to shuffled PACS images, repeated if necessary."""
    labeled_paths = [
        (label, path)
        for domain in PACS_DOMAINS
        for split_directory in (get_domain_paths(domain).train, get_domain_paths(domain).test)
        for label, paths in scan_image_folder(split_directory).items()
        for path in paths
    ]
    permutation = np.random.default_rng(0).permutation(len(labeled_paths))
    for index in range(image_count):
        label, path = labeled_paths[permutation[index % len(labeled_paths)]]
        (output_directory / label).mkdir(parents=True, exist_ok=True)
        (output_directory / label / f"{index}{path.suffix}").symlink_to(path)
    return output_directory


def write_instance_classes(class_count: int, output_directory: Path) -> Path:
    """Create an image folder in which each class is three crops of one PACS image."""
    paths = list(iter_images(DATA_DIRECTORY / "pacs"))[:: 3000 // class_count][:class_count]
    for class_index, path in enumerate(paths):
        class_directory = output_directory / str(class_index)
        class_directory.mkdir(parents=True)
        image = Image.open(path).convert("RGB")
        for crop_index in range(3):
            left = 9 * crop_index
            top = 7 * crop_index
            box = (left, top + class_index % 5, left + 180, top + 180)
            image.crop(box).save(class_directory / f"{crop_index}.jpg")
    return output_directory


def sample_photo_support_set(work_directory: Path) -> Path:
    """Sample 5 images per class from the PACS photo domain."""
    return sample_support_set(get_domain_paths("photo").train, 5, 0, work_directory / "shots")


def measure_large_support_sets(work_directory: Path, size: int) -> None:
    """Measure `fit` and `export` with many support images, at an input of `size` pixels."""
    for image_count in (350, 3500):
        title = f"{image_count} shots"
        data_directory = link_pacs_images(image_count, work_directory / str(image_count))
        bundle = work_directory / f"bundle-{image_count}"
        options = {"support": data_directory, "model": BACKBONE, "size": size, "out": bundle}
        measure_subcommand(title, "fit", options, include_python=image_count < 1000)
        measure_subcommand(title, "export", {"bundle": bundle}, include_python=False)


def measure_many_classes(work_directory: Path) -> None:
    """Measure `fit`, `export` and `eval` with many classes."""
    for class_count in (100, 1000):
        title = f"{class_count} classes"
        data_directory = write_instance_classes(class_count, work_directory / str(class_count))
        bundle = work_directory / f"bundle-{class_count}"
        options = {"support": data_directory, "model": BACKBONE, "size": 64, "out": bundle}
        measure_subcommand(title, "fit", options, include_python=False)
        measure_subcommand(title, "export", {"bundle": bundle}, include_python=False)
        measure_subcommand(title, "eval", {"bundle": bundle, "data": data_directory})


def measure_many_files(work_directory: Path) -> None:
    """Measure `predict`, `eval` and `collect` on large directories."""
    bundle = work_directory / "bundle"
    support_directory = sample_photo_support_set(work_directory)
    edgeadapt.fit(support_directory, BACKBONE, size=64, method="lccs", out=bundle)
    edgeadapt.export(bundle)
    for file_count in (5000, 50_000):
        title = f"{file_count} files"
        data_directory = link_pacs_images(file_count, work_directory / str(file_count))
        include_python = file_count < 10_000
        commands: list[tuple[object, ...]] = [
            (EDGEADAPT_EXECUTABLE, "predict", bundle, data_directory)
        ]
        if include_python:
            commands += [(sys.executable, "-c", EDGEADAPT_PREDICT_SCRIPT, bundle, data_directory)]
        measure_commands(f"predict, {title}", *commands)
        eval_options = {"bundle": bundle, "data": data_directory}
        measure_subcommand(title, "eval", eval_options, include_python)
        workspace = work_directory / f"pool-{file_count}"
        collect_options = {"source": data_directory, "out": workspace, "teacher": "none"}
        measure_subcommand(title, "collect", collect_options, include_python=False)


def measure_research_commands(work_directory: Path) -> None:
    """Measure `train`, `diagnose` and `compare` on many images."""
    support_directory = sample_photo_support_set(work_directory)
    for image_count in (350, 3500):
        title = f"{image_count} images"
        data_directory = link_pacs_images(image_count, work_directory / str(image_count))
        options = {"data": data_directory, "model": BACKBONE, "size": 64}
        train_options = options | {"epochs": 3, "out": work_directory / "trained"}
        measure_subcommand(title, "train", train_options)
        target_options = {
            "target": data_directory,
            "teacher": "none",
            "out": work_directory / "with-target",
        }
        measure_subcommand(f"{title}, with a target", "train", train_options | target_options)
        measure_subcommand(title, "diagnose", options | {"plot": work_directory / "shift.png"})
        compare_options = {"support": support_directory, "methods": "finetune,lccs", "draws": 1}
        measure_subcommand(title, "compare", options | compare_options)


def write_large_jpegs(image_count: int, output_directory: Path) -> Path:
    """Write 12-megapixel JPEG files, each a horizontal shift of one phone photograph."""
    output_directory.mkdir()
    pillow_heif.register_heif_opener()
    with Image.open(DATA_DIRECTORY / "formats" / "phone" / "IMG_5195.HEIC") as photograph:
        pixels = cv2.resize(np.asarray(photograph), (4032, 3024))
    for index in range(image_count):
        image = Image.fromarray(np.roll(pixels, 37 * index, 1))
        image.save(output_directory / f"{index}.jpg", quality=92)
    return output_directory


def measure_large_images(work_directory: Path) -> None:
    """Compare `predict` on 12-megapixel files with a Pillow and ONNX Runtime script."""
    bundle = work_directory / "bundle"
    support_directory = sample_photo_support_set(work_directory)
    model_directory = get_domain_paths("photo").model
    edgeadapt.fit(support_directory, model_directory, method="lccs", epochs=0, out=bundle)
    edgeadapt.export(bundle)
    image_directory = write_large_jpegs(100, work_directory / "photographs")
    file_megabytes = (image_directory / "0.jpg").stat().st_size / 1e6
    command_seconds, python_seconds, baseline_seconds = measure_commands(
        f"100 images of 12 megapixels, {file_megabytes:.1f} MB each",
        (EDGEADAPT_EXECUTABLE, "predict", bundle, image_directory),
        (sys.executable, "-c", EDGEADAPT_PREDICT_SCRIPT, bundle, image_directory),
        (sys.executable, "-c", BASELINE_PREDICT_SCRIPT, bundle, image_directory),
    )
    print(
        f"speedup over Pillow with ONNX Runtime: {baseline_seconds / command_seconds:.1f}x, "
        f"{baseline_seconds / python_seconds:.1f}x in Python"
    )


def main() -> None:
    """Run the requested parts."""
    part_names = ["shots", "classes", "files", "research", "photographs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=part_names, help=", ".join(part_names))
    parser.add_argument("--size", type=int, default=224, help="The input size, for shots.")
    arguments = parser.parse_args()
    parts: dict[str, Callable[[Path], None]] = {
        "shots": partial(measure_large_support_sets, size=arguments.size),
        "classes": measure_many_classes,
        "files": measure_many_files,
        "research": measure_research_commands,
        "photographs": measure_large_images,
    }
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as work_directory:
            parts[name](Path(work_directory))


if __name__ == "__main__":
    main()
