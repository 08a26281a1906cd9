"""Group similar images that were copied into a workspace, so that one key can label a group."""

from pathlib import Path

import numpy as np

from edgeadapt.data.clustering import cluster_embeddings
from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.loader import iter_decoded_batches
from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.utils.types import Uint8Array
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, Workspace

MAX_CLUSTERED_IMAGES = 4000


def cluster_ungrouped_images(workspace: Workspace) -> None:
    """Group the pending images by their 4x4 color thumbnails, and store the groups.

    Those that `collect` added have a group, and those that `serve` added are sorted by their
    prediction instead.
    """
    state = workspace.read_state()
    paths = [
        path
        for path in workspace.list_images(SUPPORT_SPLIT.pending)
        if path.name not in state.group_ids and path.name not in state.predictions
    ]
    batches = iter_decoded_batches(
        filter(workspace.contains, paths[:MAX_CLUSTERED_IMAGES]), _read_thumbnail
    )
    thumbnails = dict(
        item for batch in batches for item in batch if not isinstance(item, ImageError)
    )
    if thumbnails:
        group_ids = cluster_embeddings(np.stack(list(thumbnails.values())))
        with workspace.edit_state() as state:
            state.add_groups(dict(zip(thumbnails, group_ids, strict=True)))


def _read_thumbnail(path: Path) -> tuple[str, Uint8Array]:
    return path.name, resize_image(read_image(path, 32), 4, 4).ravel()
