"""Move the selected frames from a workspace's unlabeled pool to its labeling queue."""

import random
from pathlib import Path

import torch

from edgeadapt.active_learning.embeddings import EmbeddingModels
from edgeadapt.active_learning.selection import select_frames
from edgeadapt.data.clustering import cluster_embeddings
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, UNLABELED_DIRECTORY, Prediction, Workspace

# The number of frames selected by earlier runs that a new selection is compared with.
MAX_PRESELECTED_FRAMES = 200


def queue_frames_for_labeling(
    workspace: Workspace,
    models: EmbeddingModels,
    *,
    count: int,
    pool_size: int,
    seed: int,
    read_errors: list[str],
) -> list[Path]:
    """Move selected frames from the pool to `to-label/`, and store their groups and predictions.

    Args:
        workspace: The workspace that contains the pool.
        models: The models that embed the frames.
        count: The maximum number of frames to select.
        pool_size: The target number of frames that one run adds to the pool. The newest
            `1.25 * pool_size` frames are the candidates.
        seed: Seeds the sample of the frames that earlier runs selected.
        read_errors: Receives a message for each file that cannot be decoded.

    Returns:
        The new paths of the selected frames, in order of selection.

    Raises:
        EdgeAdaptError: The workspace contains no frames.
    """
    pool_paths = workspace.list_images(UNLABELED_DIRECTORY)
    preselected_paths = workspace.list_images(*SUPPORT_SPLIT)
    if not pool_paths:
        if preselected_paths:
            return []
        first_error = read_errors[0] if read_errors else ""
        raise EdgeAdaptError(f"No frame was collected. {first_error}".strip())
    sample_size = min(len(preselected_paths), MAX_PRESELECTED_FRAMES)
    preselected_paths = random.Random(seed).sample(preselected_paths, sample_size)
    # The newest frames take priority, because a later run is meant to capture what has changed.
    pool_paths.sort(key=lambda path: path.stat().st_mtime, reverse=True)
    candidate_paths = sorted(pool_paths[: pool_size * 5 // 4])

    embeddings = models.embed_images([*preselected_paths, *candidate_paths], read_errors)
    preselected_count = len(set(preselected_paths).intersection(embeddings.paths))
    stored_times = workspace.read_state().screen_times
    screen_times = torch.tensor([stored_times.get(path.name, 1.0) for path in embeddings.paths])
    indices, descriptors = select_frames(embeddings, preselected_count, count, screen_times)

    queue_directory = workspace.root / SUPPORT_SPLIT.pending
    selected_paths = [embeddings.paths[index] for index in indices]
    queued_paths = [
        workspace.move_file(path, queue_directory / path.name) for path in selected_paths
    ]
    file_names = [path.name for path in queued_paths]
    with workspace.edit_state() as state:
        group_ids = cluster_embeddings(descriptors.numpy())
        state.add_groups(dict(zip(file_names, group_ids, strict=True)))
        if embeddings.model is not None and embeddings.model.scores is not None:
            for name, scores in zip(file_names, embeddings.model.scores[indices], strict=True):
                label = models.labels[int(scores.argmax())]
                state.predictions[name] = Prediction(label, float(scores.max()))
    return queued_paths
