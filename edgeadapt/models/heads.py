"""Classification heads. Each maps features of shape (N, D) to logits of shape (N, class_count)."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.models.state_dict import StoredModule, extract_by_prefix


class LinearHead(StoredModule):
    """A linear layer, initialized with frozen copies of the arguments.

    Args:
        weight: Shape (class_count, D).
        bias: Shape (class_count,).
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {"weight": "weight", "bias": "bias"}

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
        self.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class CentroidHead(StoredModule):
    """A nearest-centroid classifier with cosine similarity.

    Args:
        centroids: Shape (class_count, D). The common norm of the rows is the logit scale.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {"centroids": "centroids"}

    centroids: Tensor

    def __init__(self, centroids: Tensor) -> None:
        super().__init__()
        self.register_buffer("centroids", centroids)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(l2_normalize(features), self.centroids)


class ResidualHead(StoredModule):
    """A linear layer on the logits of another head, followed by the features.

    It corrects a head that is not linear. A linear head and its correction are merged instead.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {"base_head": "base", "linear": "linear"}

    def __init__(self, base_head: nn.Module, linear: LinearHead) -> None:
        super().__init__()
        self.base_head = base_head
        self.linear = linear

    def forward(self, features: Tensor) -> Tensor:
        base_count = get_feature_count(self.base_head)  # An auxiliary network's features follow.
        base_features = features[:, :base_count] if base_count < features.shape[1] else features
        return self.linear(torch.cat([self.base_head(base_features), features], 1))


class PartialHead(StoredModule):
    """A hierarchical head, for when the support set lacks some of the source model's classes.

    `source_head` divides the probability between each absent class and the group of all support
    classes. `support_head` then divides the group's probability among its members.

    Args:
        source_head: The source model's head.
        support_head: Has one output per entry of `support_labels`.
        novelty_head: Scores the similarity of L2-normalized features to the new classes, which
            adds to the group's probability. None if there is no new class.
        support_labels: The int64 indices of the classes in the support set.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {
        "source_head": "source",
        "support_head": "shot",
        "novelty_head": "novelty",
        "support_labels": "shot_labels",
    }

    support_labels: Tensor
    shared_labels: Tensor
    output_indices: Tensor

    def __init__(
        self,
        source_head: nn.Module,
        support_head: nn.Module,
        novelty_head: LinearHead | None,
        support_labels: Tensor,
    ) -> None:
        super().__init__()
        self.source_head = source_head
        self.support_head = support_head
        self.novelty_head = novelty_head
        self.register_buffer("support_labels", support_labels)
        source_class_count = get_class_count(source_head)
        # The classes that both the source model and the support set have.
        shared_labels = support_labels[support_labels < source_class_count]
        # For each class, its column in the concatenation of the source's and the group's logits.
        output_indices = torch.arange(source_class_count + len(support_labels) - len(shared_labels))
        output_indices[support_labels] = source_class_count + torch.arange(len(support_labels))
        self.register_buffer("shared_labels", shared_labels, persistent=False)
        self.register_buffer("output_indices", output_indices, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.combine_logits(features, self.support_head(features))

    def combine_logits(self, features: Tensor, support_logits: Tensor) -> Tensor:
        """Return the logits of all classes, given those that divide the support classes."""
        source_log_probabilities = self.source_head(features).log_softmax(1)
        group_terms = []
        if len(self.shared_labels):
            group_terms.append(source_log_probabilities.index_select(1, self.shared_labels))
        if self.novelty_head is not None:
            group_terms.append(self.novelty_head(l2_normalize(features)))
        group_logit = torch.cat(group_terms, 1).logsumexp(1, keepdim=True)
        support_logits = group_logit + support_logits.log_softmax(1)
        logits = torch.cat([source_log_probabilities, support_logits], 1)
        return logits.index_select(1, self.output_indices)


def scale_logits(head: nn.Module, factor: float) -> None:
    """Multiply a head's logits by `factor`, in place. This changes no predicted label.

    A `PartialHead` is not linear in its parameters, and is left unchanged.
    """
    if isinstance(head, ResidualHead):
        head = head.linear
    if not isinstance(head, PartialHead):
        for tensor in head.state_dict().values():
            tensor *= factor


def get_class_count(head: nn.Module) -> int:
    """Return the number of logits that `head` outputs."""
    if isinstance(head, PartialHead):
        return len(head.output_indices)
    if isinstance(head, ResidualHead):
        head = head.linear
    return len(next(iter(head.state_dict().values())))


def get_feature_count(head: nn.Module) -> int:
    """Return the number of features that `head` takes."""
    if isinstance(head, PartialHead):
        return get_feature_count(head.source_head)
    if isinstance(head, ResidualHead):
        return head.linear.weight.shape[1] - get_class_count(head.base_head)
    return int(next(iter(head.state_dict().values())).shape[1])


def widen_head(head: nn.Module, extra_count: int) -> nn.Module:
    """Return a head with the same logits, which ignores `extra_count` appended features."""
    if isinstance(head, LinearHead):
        return LinearHead(F.pad(head.weight, (0, extra_count)), head.bias)
    class_count = get_class_count(head)
    weight = torch.eye(class_count, class_count + get_feature_count(head) + extra_count)
    return ResidualHead(head, LinearHead(weight, torch.zeros(class_count)))


def l2_normalize(features: Tensor) -> Tensor:
    """Scale vectors to unit length along the last dimension. A zero vector stays zero."""
    return features / (features.square().sum(-1, keepdim=True) + 1e-12).sqrt()


def create_head_from_state(state: Mapping[str, Tensor]) -> nn.Module:
    """Rebuild a head from its stored state, whose keys identify the type of head."""
    if "centroids" in state:
        return CentroidHead(state["centroids"])
    if "weight" in state:
        return LinearHead(state["weight"], state["bias"])
    if "linear.weight" in state:
        linear = LinearHead(state["linear.weight"], state["linear.bias"])
        return ResidualHead(create_head_from_state(extract_by_prefix("base.", state)), linear)
    novelty_state = extract_by_prefix("novelty.", state)
    return PartialHead(
        create_head_from_state(extract_by_prefix("source.", state)),
        create_head_from_state(extract_by_prefix("shot.", state)),
        LinearHead(novelty_state["weight"], novelty_state["bias"]) if novelty_state else None,
        state["shot_labels"],
    )
