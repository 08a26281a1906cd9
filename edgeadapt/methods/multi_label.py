"""Distinguish a multi-label model from a one-of-many model that also ends in sigmoids."""

from torch import Tensor

# A shot has several true classes if its second-highest sigmoid exceeds this probability.
_MIN_PROBABILITY = 0.9
# Under domain shift a one-of-many model does that for a few shots too. Tuned on one-vs-rest heads,
# on the `train` splits of the camera tasks and PACS.
_MIN_SHOT_FRACTION = 0.1


def find_co_occurring_classes(logits: Tensor) -> list[int]:
    """Return the two classes that are most often true together, or none for a one-of-many model.

    Args:
        logits: The inputs of the model's sigmoids on the shots, shape (N, class_count).
    """
    top_logits, top_classes = logits.topk(2)
    pairs = top_classes[top_logits[:, 1].sigmoid() > _MIN_PROBABILITY].sort().values
    if len(pairs) < _MIN_SHOT_FRACTION * len(logits):
        return []
    distinct_pairs, counts = pairs.unique(dim=0, return_counts=True)
    return distinct_pairs[counts.argmax()].tolist()
