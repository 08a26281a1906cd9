"""Scenes: the images of one burst, visit or object."""

import pytest
import torch
from PIL import ExifTags, Image

from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.samples import Sample
from edgeadapt.data.scenes import group_scenes
from support.datasets import generate_labeled_images


def create_noise_dataset(paths):
    samples = [path and Sample(path) for path in paths]
    images = torch.randint(256, (len(paths), 16, 16, 3), dtype=torch.uint8)
    return ImageDataset(images, torch.zeros(len(paths), dtype=torch.long), samples)


def test_distinct_images_form_distinct_scenes():
    images, targets = generate_labeled_images(30)
    dataset = ImageDataset(torch.tensor(images), targets, [None] * 90)
    assert len(group_scenes(dataset, torch.randn(90, 200)).unique()) == 90


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("R1_IMAG0203_0 R1_IMAG0206_1 R1_IMAG0390_0 R2_IMAG0204_0", [0, 0, 1, 2]),
        ("2012-09-11_15_53_00_2 2012-09-11_15_55_10_9 2012-09-12_15_53_00_2", [0, 0, 1]),
        ("IMG_20240105_101500 IMG_20240105_101502 IMG_20240105_181500", [0, 0, 1]),
        ("gate_00h00m01.000s gate_00h00m03.500s gate_00h10m00.000s", [0, 0, 1]),
        ("001 002 003 004 005", [0, 1, 2, 3, 4]),
        ("monday tuesday 2099-99-99_10_10_10", [0, 1, 2]),
    ],
)
def test_file_names_link_one_visit(names, expected, tmp_path):
    paths = [tmp_path / f"{name}.jpg" for name in names.split()]
    assert group_scenes(create_noise_dataset(paths)).tolist() == expected


def test_exif_time_links_one_visit(tmp_path):
    times = {"a": "10:00:00", "b": "16:00:00", "c": "10:01:30"}
    for name, time in times.items():
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2026:05:01 {time}"
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.jpg", exif=exif)
    dataset = create_noise_dataset([tmp_path / f"{name}.jpg" for name in times])
    assert group_scenes(dataset).tolist() == [0, 1, 0]


def test_embeddings_link_one_object_at_another_exposure():
    dataset = create_noise_dataset([None] * 8)
    dataset.images[5] = dataset.images[2] // 3
    embeddings = torch.randn(8, 200)
    assert len(group_scenes(dataset, embeddings).unique()) == 8
    embeddings[5] = embeddings[2]
    scene_ids = group_scenes(dataset, embeddings)
    assert (len(scene_ids.unique()), scene_ids[5]) == (7, scene_ids[2])
