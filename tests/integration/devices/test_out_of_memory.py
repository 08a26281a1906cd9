"""Recovery from out-of-memory errors, which are injected on the CPU."""

import numpy as np
import pytest
import torch

import edgeadapt
from edgeadapt.config import InputOptions
from edgeadapt.engine.device import DeviceContext
from edgeadapt.methods.finetune import TrainingSet, finetune_model
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.loading.factory import load_source_model
from edgeadapt_runtime import EdgeAdaptError
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images
from support.models import run_fit
from support.reference import predict_scores


def inject_oom(monkeypatch, should_fail):
    """Fail each forward pass for which `should_fail(model, batch_size)` is true."""
    forward_features = ImageClassifier.forward_features

    def forward_or_fail(model, images):
        if should_fail(model, len(images)):
            raise torch.OutOfMemoryError
        return forward_features(model, images)

    monkeypatch.setattr(ImageClassifier, "forward_features", forward_or_fail)


def test_fit_shrinks_batches_after_oom(source_model, support_directory, tmp_path, monkeypatch):
    def fit_and_predict():
        bundle = run_fit(support_directory, source_model, tmp_path / "out").bundle
        return predict_scores(bundle, generate_labeled_images(5, seed=1)[0])

    expected = fit_and_predict()
    inject_oom(monkeypatch, lambda model, batch_size: batch_size > 4)
    np.testing.assert_allclose(fit_and_predict(), expected, atol=0.02)


def test_fit_reports_oom_at_batch_size_one(source_model, support_directory, tmp_path, monkeypatch):
    inject_oom(monkeypatch, lambda model, _: model.memory_format == torch.channels_last)
    with pytest.raises(EdgeAdaptError, match="out of memory"):
        run_fit(support_directory, source_model, tmp_path / "out")


def test_finetune_retry_restarts_from_initial_weights(source_model, monkeypatch):
    images, targets = generate_labeled_images(4)
    weights = torch.ones(len(targets))
    training_set = TrainingSet(torch.from_numpy(images), torch.eye(3)[targets], weights)

    def finetune(micro_batch_size, failing_call):
        options = InputOptions(size=IMAGE_SIZE)
        model = load_source_model(source_model, None, CLASSES, options).network
        batch_sizes = []

        def should_fail(model, batch_size):
            batch_sizes.append(batch_size)
            return len(batch_sizes) == failing_call

        with monkeypatch.context() as patch:
            inject_oom(patch, should_fail)
            finetune_model(
                model,
                model,
                training_set,
                DeviceContext(torch.device("cpu"), False, micro_batch_size),
                torch.Generator().manual_seed(0),
                sample_count=90,
                step_size=0.3,
                description="Test",
            )
        return model.state_dict(), batch_sizes

    retried_state, batch_sizes = finetune(64, failing_call=7)
    assert batch_sizes[:8] == [16] * 7 + [8]
    torch.testing.assert_close(retried_state, finetune(8, failing_call=None)[0], rtol=0, atol=1e-3)


def test_train_oom_error_names_batch(source_model, support_directory, tmp_path, monkeypatch):
    inject_oom(monkeypatch, lambda model, batch_size: model.training and batch_size > 4)
    with pytest.raises(EdgeAdaptError, match=r"step of \d+ images. Use a smaller batch"):
        edgeadapt.train(
            support_directory, source_model, out=tmp_path / "out", size=IMAGE_SIZE, device="cpu"
        )
