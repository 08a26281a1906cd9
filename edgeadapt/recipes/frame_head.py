"""Fit the head of a model that contains the teacher to the shots and the pseudo-labeled frames."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.methods.losses import limit_class_weights
from edgeadapt.methods.pseudo_labeling.training_set import PSEUDO_LABEL_FOLD_COUNT
from edgeadapt.methods.residual_head import ResidualRegression
from edgeadapt.models.heads import get_feature_count
from edgeadapt.recipes.candidates import AdaptationTask, Candidate


@dataclass(frozen=True)
class FrameHeadHyperparameters:
    """Hyperparameters of the head, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        frame_weight_per_class: Total weight of one class's frames, in shots.
        min_strength: Lower bound on the strength of the head.
    """

    frame_weight_per_class: float = 20.0
    min_strength: float = 0.7


HYPERPARAMETERS = FrameHeadHyperparameters()


def fit_head_on_frames(start: Candidate, task: AdaptationTask) -> Candidate:
    """Return `start` with a residual head on the teacher's features of the shots and the frames."""
    frames = task.frames
    assert frames is not None and frames.teacher_features is not None
    student = start.student
    source_head = student.network.head
    # The other features matter only through the source's logits, which the labeler has stored.
    padding = (
        get_feature_count(source_head) - student.teacher_feature_count
        if student.has_source_head
        else 0
    )
    features = F.pad(frames.teacher_features, (padding, 0))
    source_logits = frames.source_logits if student.has_source_head else features[:, :0]
    strength = max(start.summary.strength, HYPERPARAMETERS.min_strength)
    anchor_count = len(task.group_ids)
    classes = torch.arange(start.logits.shape[1])
    one_hot = F.one_hot(task.targets[:anchor_count], len(classes)).float()

    def create_regression(support_mask: Tensor) -> tuple[ResidualRegression, Tensor]:
        _, probabilities, weights = frames.predict(support_mask)
        max_total = HYPERPARAMETERS.frame_weight_per_class
        weights = limit_class_weights(weights, probabilities, max_total)
        weights = torch.cat([support_mask[:anchor_count].float(), weights])
        rows = weights > 0
        targets = torch.cat([one_hot, probabilities])[rows]
        blocks = student.split_features(features[rows])
        return ResidualRegression(
            blocks, weights[rows], source_logits[rows], targets, classes
        ), rows

    logits = start.logits.clone()
    for indices, support_mask in task.create_folds(PSEUDO_LABEL_FOLD_COUNT):
        regression, _ = create_regression(support_mask)
        logits[indices] = regression.predict(features[indices], source_logits[indices], strength)
    regression, rows = create_regression(torch.ones(len(task.targets), dtype=torch.bool))
    model = start.model.copy_with_head(regression.fit_head(source_head, strength))
    summary = replace(start.summary, strength=strength, frames=int(rows[anchor_count:].sum()))
    return replace(start, model=model, summary=summary, logits=logits)
