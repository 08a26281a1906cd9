"""What an engineer would try without edgeadapt: the source, a linear probe and fine-tuning."""

import copy
import functools
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from adaptation_tasks import AdaptationTask
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt.models.loading.factory import DEFAULT_BACKBONE
from finetune_baseline import finetune_model
from timm_reference import get_class_names, load_labeled_images, load_timm_model

BASELINE_METHODS = ("source", "probe", "fine-tuning")


def run_baseline(task: AdaptationTask, method: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the test set's probabilities, shape (N, C), and its class indices."""
    torch.manual_seed(seed)
    model, test_images, test_targets, test_features = _load_test_set(
        task.model_directory, task.test_directory
    )
    images, targets = load_labeled_images(model, task.support_directory)
    if method == "probe":
        probe = LogisticRegression(class_weight="balanced", max_iter=1000)
        probe.fit(_extract_features(model, images).numpy(), targets.numpy())
        scores = np.zeros((len(test_targets), len(get_class_names(model))))
        scores[:, probe.classes_] = probe.predict_proba(test_features.numpy())
        return scores, test_targets.numpy()
    if method == "fine-tuning":
        model = finetune_model(copy.deepcopy(model), images, targets)
        test_features = _extract_features(model, test_images)
    logits = model.get_classifier()(test_features).detach()
    return logits.softmax(1).numpy(), test_targets.numpy()


@functools.lru_cache(maxsize=1)
def _load_test_set(
    model_directory: Path | None, directory: Path
) -> tuple[Any, Tensor, Tensor, Tensor]:
    """Return the model, and the test set's images, class indices and features."""
    if model_directory is not None:
        model = load_timm_model(model_directory)
    else:
        labels = list(scan_image_folder(directory))
        config = {"label_names": labels, "crop_pct": 1.0, "crop_mode": "squash"}
        model = timm.create_model(DEFAULT_BACKBONE, pretrained=True, num_classes=len(labels)).eval()
        model.pretrained_cfg.update(config)
    images, targets = load_labeled_images(model, directory)
    return model, images, targets, _extract_features(model, images)


@torch.no_grad()
def _extract_features(model: Any, images: Tensor) -> Tensor:
    batches = (batch.contiguous(memory_format=torch.channels_last) for batch in images.split(8))
    return torch.cat(
        [model.forward_head(model.forward_features(batch), pre_logits=True) for batch in batches]
    )
