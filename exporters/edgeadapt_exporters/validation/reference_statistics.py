"""Measure the reference statistics for the runtime's out-of-distribution and drift detection."""

import numpy as np

from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.validation.appearance_calibration import calibrate_appearance
from edgeadapt_exporters.validation.embedding_calibration import calibrate_embeddings
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.monitoring.appearance import create_appearances
from edgeadapt_runtime.monitoring.reference_statistics import ReferenceStatistics

# These counts bound the inference time, and are enough to cover the feature space.
_MAX_SUPPORT_IMAGES = 1024
# Unlabeled frames are embedded only until the total reaches this count.
_MAX_IMAGES_WITH_FRAMES = 192


def measure_reference_statistics(
    session: OnnxRuntimeCpuEngine, samples: BundleSamples, embedding_offset: int = 0
) -> ReferenceStatistics:
    """Pool the stored images' appearance and embeddings, and calibrate the thresholds.

    Args:
        session: A model with the `statistics` output. Each variant needs its own reference: on a
            static scene, quantization error alone could make a frame unfamiliar.
        samples: Provides the support images and any unlabeled frames.
        embedding_offset: The index at which the embedding starts in that output.

    Returns:
        The statistics to store in the model file's metadata.
    """
    support_images = samples.support_images[:_MAX_SUPPORT_IMAGES]
    frames = inlier_frames = support_images[:0]
    if samples.unlabeled_images is not None and samples.inlier_mask is not None:
        frames = samples.unlabeled_images
        inlier_frames = frames[samples.inlier_mask]
    frame_count = max(_MAX_IMAGES_WITH_FRAMES - len(support_images), 0)
    statistics = session.infer(np.concatenate([support_images, inlier_frames[:frame_count]]))[1]
    augmented_statistics = session.infer(samples.augmented_images)[1]
    return ReferenceStatistics(
        vector_length=statistics.shape[1],
        embedding_offset=embedding_offset,
        appearance=calibrate_appearance(
            create_appearances(support_images), create_appearances(frames)
        ),
        embedding=calibrate_embeddings(
            statistics[:, embedding_offset:], augmented_statistics[:, embedding_offset:]
        ),
    )
