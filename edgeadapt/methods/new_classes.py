"""Decide whether a new class can be learned although some of the source's classes have no shots.

It then claims the images within a cosine similarity of its centroid. Nothing but the source model
shows how near the classes without shots lie.
"""

import torch
from torch import Tensor

from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.methods.centroids import compute_leave_one_out_similarities
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import format_list

# A new class never claims an image of a lower similarity. On the `train` splits, classes with a
# wider radius took up to all the images of an old class, and those with a narrower one under 15%.
MIN_NEW_CLASS_SIMILARITY = 0.8
# From this mean probability of one old class, the new shots may simply be images of it.
_MAX_OLD_CLASS_PROBABILITY = 0.95
# Old classes with a lower mean probability are not named in the error.
_MIN_NAMED_PROBABILITY = 0.1


def check_new_classes(
    source_logits: Tensor, features: Tensor, targets: Tensor, class_mapping: ClassMapping
) -> None:
    """Ask for shots of the old classes that a new one cannot be told apart from.

    Args:
        source_logits: The source model's CPU logits, shape (N, source_class_count).
        features: Its CPU features, shape (N, D).
        targets: Class indices, shape (N,).
        class_mapping: The classes, and which of them the support set has.

    Raises:
        EdgeAdaptError: The source model takes a new class's shots for classes without shots, and
            either is sure of it, or the shots are too diverse to define a narrow class.
    """
    source_count = class_mapping.source_class_count
    is_absent = ~torch.isin(torch.arange(source_count), targets)
    for index, label in enumerate(class_mapping.new_classes, source_count):
        is_member = targets == index
        probabilities = source_logits[is_member].softmax(1).mean(0) * is_absent
        one_class = torch.zeros_like(targets[is_member])
        _, similarities = compute_leave_one_out_similarities(features[is_member], one_class)
        is_diverse = len(similarities) > 0 and similarities.mean() < MIN_NEW_CLASS_SIMILARITY
        is_certain = probabilities.max() >= _MAX_OLD_CLASS_PROBABILITY
        if is_certain or (is_diverse and probabilities.sum() > 0.5):
            named_count = max(1, int((probabilities >= _MIN_NAMED_PROBABILITY).sum()))
            similar = [class_mapping.labels[old] for old in probabilities.topk(named_count).indices]
            raise EdgeAdaptError(
                f"The new class {label!r} cannot be told apart from {format_list(similar)}, and "
                f"would take their images. Add a few shots of {format_list(similar)} too. If it is "
                "one of the model's classes, rename the directory."
            )
