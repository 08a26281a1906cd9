"""Cluster image embeddings, so that similar images can be shown next to each other."""

from typing import Any

from numpy.typing import NDArray


def cluster_embeddings(embeddings: NDArray[Any]) -> list[int]:
    """Group embeddings with Ward's hierarchical clustering.

    The cluster count is about the square root of N, which keeps each cluster quick to review.

    Args:
        embeddings: Float array, shape (N, D).

    Returns:
        The cluster id of each embedding.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(embeddings) < 2:
        return [0] * len(embeddings)
    max_cluster_count = round(1.2 * len(embeddings) ** 0.5)
    return fcluster(linkage(embeddings, "ward"), max_cluster_count, "maxclust").tolist()
