"""Seeded adaptation runs on a shape classification task, through public interfaces only.

The colors of an image are independent of its class, so a model must use the shape.
`tests/fixtures/release-0.3.0/seeded-scores.json` has the released scores of these runs, so a
change to this module invalidates it.
"""

import itertools
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import nn

import edgeadapt
from support.compatibility import RELEASE_DIRECTORY
from support.datasets import write_images
from support.reference import predict_scores

SHAPES = ["cross", "disc", "ring"]
IMAGE_SIDE = 24
MEAN = 0.5
STD = 0.25
SOURCE_WEIGHTS = RELEASE_DIRECTORY / "inputs" / "shapes.safetensors"
RUN_NAMES = ("lccs", "auto", "auto-with-frames", "train-with-target")


def generate_shapes(count, seed, *, is_target_domain):
    """Return `count` uint8 RGB images per class, interleaved, and their class indices."""
    rng = np.random.RandomState(seed)  # Unlike Generator, its stream is fixed across releases.
    targets = np.arange(count * len(SHAPES)) % len(SHAPES)
    images = np.stack([_draw_shape(SHAPES[target], rng) for target in targets])
    if is_target_domain:
        images = images * (0.65, 0.55, 0.4) + (40, 25, 10) + rng.normal(0, 10, images.shape)
    return images.round().clip(0, 255).astype(np.uint8), targets


def _draw_shape(shape, rng):
    center = rng.uniform(0.35, 0.65, (2, 1, 1)) * IMAGE_SIDE
    radius = rng.uniform(0.22, 0.36) * IMAGE_SIDE
    offsets = np.abs(np.mgrid[:IMAGE_SIDE, :IMAGE_SIDE] + 0.5 - center)
    distance = np.hypot(*offsets)
    signed_distance = {
        "cross": np.maximum(offsets.min(0) - 0.35 * radius, offsets.max(0) - radius),
        "disc": distance - 0.8 * radius,
        "ring": np.abs(distance - 0.8 * radius) - 0.2 * radius,
    }[shape]
    coverage = (0.5 - signed_distance).clip(0, 1)[..., None]
    background = rng.uniform(20, 90, 3)
    foreground = rng.uniform(150, 255, 3)
    image = coverage * (foreground - background)
    return image - image.mean((0, 1)) + background + 20  # The mean is independent of the shape.


def create_shape_model():
    """Return an untrained model. SiLU, unlike ReLU, does not amplify rounding differences."""
    layers = []
    for in_channels, out_channels in itertools.pairwise((3, 8, 16, 24)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, len(SHAPES)))


def load_shape_model(weights_path=SOURCE_WEIGHTS):
    model = create_shape_model()
    model.load_state_dict(safetensors.torch.load_file(weights_path))
    return model.eval()


def normalize_shapes(images):
    return (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - MEAN) / STD


def generate_test_set():
    return generate_shapes(40, seed=1, is_target_domain=True)


@torch.no_grad()
def predict_test_scores(weights_path=SOURCE_WEIGHTS):
    """Return PyTorch's probabilities for the test set, shape (120, 3)."""
    return (
        load_shape_model(weights_path)(normalize_shapes(generate_test_set()[0])).softmax(1).numpy()
    )


def _write_labeled_shapes(directory, count, seed, *, is_target_domain):
    images, targets = generate_shapes(count, seed, is_target_domain=is_target_domain)
    for index, shape in enumerate(SHAPES):
        write_images(directory / shape, images[targets == index])
    return directory


# Remove two dependencies on the CPU: bfloat16 autocast, and torchvision's choice of a uint8 resize
# kernel, which rounds differently from its float kernel.
@mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
@mock.patch(
    "torchvision.transforms.v2.functional._geometry._do_native_uint8_resize_on_cpu",
    lambda interpolation: False,
)
def run_seeded(name, directory):
    """Perform the run `name`, one of RUN_NAMES, and return its probabilities for the test set."""
    frames = write_images(directory / "frames", generate_shapes(20, 2, is_target_domain=True)[0])
    output_directory = directory / "output"
    options = {"out": output_directory, "size": IMAGE_SIDE, "mean": MEAN, "std": STD}
    options |= {"seed": 1, "device": "cpu"}
    if name == "train-with-target":
        data = _write_labeled_shapes(directory / "source", 30, seed=3, is_target_domain=False)
        edgeadapt.train(
            data, load_shape_model(), target=frames, teacher="none", epochs=10, **options
        )
        return predict_test_scores(output_directory / "model.safetensors")
    support = _write_labeled_shapes(directory / "shots", 7, seed=4, is_target_domain=True)
    options |= {
        "lccs": {"method": "lccs"},
        "auto": {},
        "auto-with-frames": {"unlabelled": frames, "teacher": "none"},
    }[name]
    edgeadapt.fit(support, load_shape_model(), classes=SHAPES, **options)
    return predict_scores(output_directory, generate_test_set()[0], backend="cpu")
