"""Compare a bundle's scores, before any adaptation, with those of the source model's own library.

Each model is fitted on one class, which leaves its weights unchanged. `network` is the largest
difference of a probability when the library gets the bundle's resized image. `end to end` is that
difference when the library also decodes and resizes the file itself.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

import edgeadapt
from edgeadapt_runtime import Classifier
from shared_data import MODELS_DIRECTORY, OFFICE_DIRECTORY

TIMM_DIRECTORY = MODELS_DIRECTORY / "pacs-sketch"
TRANSFORMERS_MODELS = ("microsoft/resnet-50", "google/vit-base-patch16-224")
NORMALIZE = transforms.Compose(
    [
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class ModelForm(NamedTuple):
    """The options of `fit`, and the library's logits for a resized and for an original image."""

    name: str
    options: dict[str, Any]
    labels: list[str]
    predict_resized: Callable[[Image.Image], Tensor]
    predict_original: Callable[[Image.Image], Tensor]


def load_transformers_form(name: str) -> ModelForm:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    labels = [f"class {index}" for index in range(model.config.num_labels)]
    return ModelForm(
        name,
        {"model": name, "classes": labels},
        labels,
        lambda image: model(**processor(image, do_resize=False, return_tensors="pt")).logits,
        lambda image: model(**processor(image, return_tensors="pt")).logits,
    )


def iter_resnet_forms(directory: Path) -> Iterator[ModelForm]:
    """Yield one trained ResNet-18 as a timm directory, a checkpoint and a YOLOv5-style file."""
    model = timm.create_model(f"local-dir:{TIMM_DIRECTORY}", pretrained=True).eval()
    labels = json.loads((TIMM_DIRECTORY / "config.json").read_text())["label_names"]

    def create_form(name: str, network: Any, resize: Any, **options: Any) -> ModelForm:
        def predict(image: Image.Image) -> Tensor:
            return network(NORMALIZE(image)[None])

        return ModelForm(name, options, labels, predict, lambda image: predict(resize(image)))

    squash = transforms.Resize((224, 224))
    yield create_form("timm directory", model, squash, model=TIMM_DIRECTORY)

    tuned = torchvision.models.resnet18(num_classes=len(labels))
    tuned.load_state_dict(model.state_dict())
    tuned.fc = nn.Sequential(nn.Dropout(), tuned.fc)
    class_to_idx = {label: index for index, label in enumerate(labels)}
    weights = directory / "best.pt"
    torch.save({"state_dict": tuned.state_dict(), "class_to_idx": class_to_idx}, weights)
    yield create_form(
        "checkpoint", tuned.eval(), squash, model="torchvision:resnet18", weights=weights
    )

    path = directory / "best.onnx"
    graph = torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), verbose=False).model_proto
    onnx.helper.set_model_props(graph, {"stride": "32", "names": repr(dict(enumerate(labels)))})
    onnx.save(graph, path)
    session = onnxruntime.InferenceSession(path)

    def run_session(pixels: Tensor) -> Tensor:
        return torch.tensor(session.run(None, {session.get_inputs()[0].name: pixels.numpy()})[0])

    center_crop = transforms.Compose([transforms.Resize(224), transforms.CenterCrop(224)])
    yield create_form("ONNX file", run_session, center_crop, model=path)


def measure_form(form: ModelForm, paths: list[Path]) -> str:
    """Return a table row with both differences, and the number of equal top classes."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        support_directory = Path(temporary_directory, "shots")
        (support_directory / form.labels[0]).mkdir(parents=True)
        for index, path in enumerate(paths[:2]):
            shutil.copy(path, support_directory / form.labels[0] / f"{index}{path.suffix}")
        output_directory = Path(temporary_directory, "bundle")
        edgeadapt.fit(support_directory, out=output_directory, **form.options)
        with Classifier(output_directory, backend="cpu") as classifier:
            scores = np.array([classifier.predict(path).scores for path in paths])
            resized_images = [Image.fromarray(classifier.preprocess(path)) for path in paths]
    original_images = [Image.open(path).convert("RGB") for path in paths]
    with torch.no_grad():
        resized = torch.cat(list(map(form.predict_resized, resized_images))).softmax(1).numpy()
        original = torch.cat(list(map(form.predict_original, original_images))).softmax(1).numpy()
    errors = np.abs(scores - original).max(1)
    equal_count = (scores.argmax(1) == original.argmax(1)).sum()
    return (
        f"| {form.name} | {np.abs(scores - resized).max():.0e} | {np.median(errors):.3f} | "
        f"{errors.max():.3f} | {equal_count} of {len(paths)} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=12, help="One from each of so many classes.")
    class_directories = sorted((OFFICE_DIRECTORY / "webcam").iterdir())
    paths = [min(path.iterdir()) for path in class_directories[: parser.parse_args().images]]
    print("| model | network | end to end, median | end to end, maximum | same top class |")
    with tempfile.TemporaryDirectory() as directory:
        for form in iter_resnet_forms(Path(directory)):
            print(measure_form(form, paths), flush=True)
    for name in TRANSFORMERS_MODELS:
        print(measure_form(load_transformers_form(name), paths), flush=True)


if __name__ == "__main__":
    main()
