"""Loading unlabeled images from a directory or a video."""

import cv2
import numpy as np

from edgeadapt.data import unlabeled
from edgeadapt.data.unlabeled import load_unlabeled_images
from edgeadapt_runtime.image.preprocessing import Preprocessing
from runtime_fixtures import generate_images
from support.datasets import generate_labeled_images, write_images


def write_video(path, images):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 25, images[0].shape[1::-1])
    for image in images:
        writer.write(image[..., ::-1].copy())
    writer.release()
    return path


def test_long_video_is_sampled_uniformly_in_rgb(tmp_path, monkeypatch):
    monkeypatch.setattr(unlabeled, "MAX_UNLABELED_IMAGES", 30)
    frames, _ = generate_labeled_images(100, seed=5, size=64)
    video = write_video(tmp_path / "day 100%d.avi", frames)
    images, summary = load_unlabeled_images(video, Preprocessing(32, 32), None, seed=0)
    assert (summary.found, len(images)) == (300, 30)
    assert images.float().mean((1, 2)).argmax(1).bincount().min() >= 7
    red_video = write_video(tmp_path / "red.avi", generate_images(0, 3))
    red_images, _ = load_unlabeled_images(red_video, Preprocessing(32, 32), None, seed=0)
    assert red_images.float().mean((0, 1, 2)).argmax() == 0


def test_deduplication_keeps_small_defect_and_ignores_noise(tmp_path):
    images = np.random.default_rng(0).normal(150, 4, (20, 224, 224, 3)).astype(np.uint8)
    images[7, 100:120, 50:70] -= 25
    directory = write_images(tmp_path, images)
    distinct_images, _ = load_unlabeled_images(directory, Preprocessing(224, 224), None, seed=0)
    assert len(distinct_images) == 2
