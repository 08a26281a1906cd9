"""Measure the accuracy cost of int8 and fp16 for timm and torchvision architectures.

ImageNet backbones are adapted to a PACS domain with 5 shots per class. Each variant is compared
with float32 on the same images, and float32 is compared with PyTorch on every ninth of them.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
import torchvision

import edgeadapt
from edgeadapt.config import InputOptions
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt.models.loading.factory import load_source_model
from edgeadapt_exporters.validation.reference_scores import compute_reference_scores
from edgeadapt_exporters.variant_builder import VARIANT_RECIPES
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.bundle.manifest import read_variants
from measurement import format_mean_and_standard_error
from shared_data import MODELS_DIRECTORY, get_domain_paths, sample_support_set

DOMAIN_BY_MODEL = {
    "resnet18.tv_in1k": "art_painting",
    "densenet121.tv_in1k": "cartoon",
    "mobilenetv3_small_100.lamb_in1k": "art_painting",
    "efficientnet_b0.ra_in1k": "cartoon",
    "regnety_002.pycls_in1k": "art_painting",
    "torchvision:resnet18": "sketch",
    "torchvision:densenet121": "art_painting",
    "torchvision:mobilenet_v3_large": "cartoon",
    "torchvision:efficientnet_b0": "sketch",
    "pacs-sketch": "sketch",
    "parking-a": "parking",
}
# Each torchvision model is loaded with the weights of its timm equivalent, in state dict order.
TIMM_EQUIVALENTS = {
    "resnet18": "resnet18.tv_in1k",
    "densenet121": "densenet121.tv_in1k",
    "mobilenet_v3_large": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
}


def create_model_options(model_name: str, work_directory: Path) -> dict[str, Any]:
    """Return the `model` option of `fit`, and for torchvision also a converted `weights` file."""
    if (MODELS_DIRECTORY / model_name).is_dir():
        return {"model": MODELS_DIRECTORY / model_name}
    if not model_name.startswith("torchvision:"):
        return {"model": model_name}
    architecture = model_name.removeprefix("torchvision:")
    expected_state = torchvision.models.get_model(architecture).state_dict()
    timm_state = timm.create_model(TIMM_EQUIVALENTS[architecture], pretrained=True).state_dict()
    converted_state = {
        key: tensor.view(expected_state[key].shape)
        for key, tensor in zip(expected_state, timm_state.values(), strict=True)
    }
    weights_path = work_directory / "weights.pt"
    torch.save(converted_state, weights_path)
    return {"model": model_name, "weights": weights_path}


def compute_variant_scores(bundle: Path, images: np.ndarray) -> dict[str, np.ndarray]:
    """Return each variant's probabilities for preprocessed uint8 images, shape (N, H, W, 3)."""
    scores = {}
    for name, variant in read_variants(bundle).items():
        if name in ("fp32", "int8"):
            results = Classifier(bundle, precision=name).predict_preprocessed(images)
            scores[name] = np.stack([result.scores for result in results])
        else:  # A GPU variant is simulated on the CPU, as in the accuracy gate.
            session = VARIANT_RECIPES[name].create_session(onnx.load(variant.path))
            scores[name] = session.infer_scores(images)
    return scores


def measure_architecture(model_name: str, split: str, work_directory: Path) -> None:
    """Adapt and export one model, and print each variant's accuracy change on `split`."""
    train_directory = get_domain_paths(DOMAIN_BY_MODEL[model_name]).train
    support_directory = sample_support_set(train_directory, 5, 0, work_directory / "shots")
    bundle = work_directory / "adapted"
    model_options = create_model_options(model_name, work_directory)
    fit_result = edgeadapt.fit(support_directory, out=bundle, method="lccs", **model_options)
    start_time = time.perf_counter()
    export_result = edgeadapt.export(bundle, trt=not model_name.startswith("torchvision:"))
    export_seconds = time.perf_counter() - start_time
    print(f"{model_name}: fit {fit_result.seconds:.0f} s, export {export_seconds:.0f} s")
    for attempt in export_result.attempts:
        print("  ", attempt)

    class_paths = scan_image_folder(train_directory.with_name(split))
    targets = np.array(
        [fit_result.labels.index(label) for label, paths in class_paths.items() for _ in paths]
    )
    images = np.stack(
        [fit_result.preprocessing.apply(path) for paths in class_paths.values() for path in paths]
    )
    scores = compute_variant_scores(bundle, images)
    percent_correct = {name: 100.0 * (scores[name].argmax(1) == targets) for name in scores}
    accuracy_changes = {
        name: format_mean_and_standard_error(values - percent_correct["fp32"])
        for name, values in percent_correct.items()
        if name != "fp32"
    }
    network = load_source_model(bundle, None, None, InputOptions()).network
    pytorch_scores = compute_reference_scores(network, images[::9])
    max_difference = np.abs(pytorch_scores - scores["fp32"][::9]).max()
    print(
        f"   fp32 {percent_correct['fp32'].mean():.1f}%, {max_difference:.0e} from PyTorch; "
        f"{accuracy_changes}; serves {export_result.selected_precision} on {export_result.backend}",
        flush=True,
    )


def main() -> None:
    """Measure each requested model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=list(DOMAIN_BY_MODEL), help=", ".join(DOMAIN_BY_MODEL)
    )
    parser.add_argument("--split", default="test", help="Use train when tuning hyperparameters.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        for model_name in arguments.models:
            measure_architecture(model_name, arguments.split, Path(work_directory))


if __name__ == "__main__":
    main()
