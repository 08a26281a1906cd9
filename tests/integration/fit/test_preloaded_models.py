"""`run_fit` with a model and a teacher that the caller has already loaded."""

from dataclasses import replace

import numpy as np

from edgeadapt.config import FitConfig
from edgeadapt.models.loading.teacher import try_load_teacher
from edgeadapt.workflows.fit import load_fit_model, run_fit
from edgeadapt.workflows.fit_arguments import check_fit_arguments
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, write_images
from support.reference import predict_scores


def test_run_fit_with_preloaded_models_matches_fit(
    source_model, teacher, support_directory, tmp_path
):
    images, _ = generate_labeled_images(8, seed=4)
    config = FitConfig(
        support_directory,
        source_model,
        out=tmp_path / "expected",
        classes=CLASSES,
        unlabelled=write_images(tmp_path / "frames", images),
        teacher=teacher,
        size=IMAGE_SIZE,
        crop=(4, 2, 20, 24),
        device="cpu",
    )
    expected = run_fit(check_fit_arguments(config))
    teacher_result = try_load_teacher(str(teacher))
    # Neither name can be loaded, so the run succeeds only if it uses the objects given.
    actual = run_fit(
        check_fit_arguments(replace(config, out=tmp_path / "actual", model="a", teacher="b")),
        source_model=load_fit_model(config),
        load_teacher=lambda name: teacher_result,
    )
    assert actual.preprocessing == expected.preprocessing
    np.testing.assert_array_equal(
        predict_scores(actual.bundle, images, backend="cpu"),
        predict_scores(expected.bundle, images, backend="cpu"),
    )
