import numpy as np
import pytest

import edgeadapt
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES
from support.datasets import generate_labeled_images, write_class_directories
from support.models import run_fit


@pytest.fixture(scope="session")
def monitored_bundle(source_model, tmp_path_factory):
    """An fp32 and int8 bundle with 12 reference images per class. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("monitored")
    support_directory = write_class_directories(directory / "shots", dict.fromkeys(CLASSES, 12))
    bundle = run_fit(support_directory, source_model, directory / "out", method="lccs").bundle
    return edgeadapt.export(bundle, precision="int8").bundle


@pytest.fixture(params=["fp32", "int8"])
def classifier(monitored_bundle, request):
    return Classifier(monitored_bundle, color="rgb", precision=request.param)


@pytest.fixture(scope="session")
def held_out_images():
    """600 shuffled images from the distribution that `monitored_bundle` was fitted on."""
    return np.random.default_rng(0).permutation(generate_labeled_images(200, seed=4)[0])
