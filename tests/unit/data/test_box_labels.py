"""COCO, YOLO and Pascal VOC, in the layouts that labelling tools export."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from edgeadapt.data.domains import scan_domains
from edgeadapt.data.labels.reading import read_fit_sets, read_label_set, read_training_sets
from edgeadapt_runtime import EdgeAdaptError
from runtime_fixtures import CLASSES
from support.label_files import (
    LabeledBox,
    create_coco_document,
    crop_boxes,
    write_box_csv,
    write_coco,
    write_frames,
    write_text,
    write_voc,
    write_yolo_config,
    write_yolo_labels,
)


def write_config(**entries):
    return lambda root: write_yolo_config(root / "data.yaml", **entries)


def write_image_lists(root):
    for split in ("train", "val"):
        paths = (root / "images" / split).iterdir()
        lines = [f"data/images/{split}/{path.name}\r\n" for path in paths]
        write_text(root / f"{split}.txt", "".join(lines))
    return write_yolo_config(root / "data.yaml", path=".", Train="train.txt", Validation="val.txt")


def write_image_sets(root):
    for seed, split in enumerate(("train", "val")):
        write_text(root / f"ImageSets/Main/{split}.txt", f"frame-{seed}-0\nframe-{seed}-1\n")
    write_text(root / "ImageSets/Main/trainval.txt", "absent")


def write_class_list(root):
    write_text(root / "classes.txt", "\n".join(CLASSES))


# The directory of a split's images, the writer and path of its labels, and a final step.
LAYOUTS = {
    "coco": ("{}2017", write_coco, "annotations/instances_{}2017.json", None),
    "cvat coco": ("images/{}", write_coco, "annotations/instances_{}.json", None),
    "roboflow coco": ("{}", write_coco, "{}/_annotations.coco.json", None),
    "roboflow csv": ("{}", write_box_csv, "{}/_annotations.csv", None),
    "roboflow voc": ("{}", write_voc, "{}", None),
    "voc": ("JPEGImages", write_voc, "Annotations", write_image_sets),
    "split voc": ("images/{}", write_voc, "annotations/{}", None),
    "ultralytics": (
        *("images/{}", write_yolo_labels, "labels/{}"),
        write_config(path="../datasets/moved", train="images/train", val="images/val", test=""),
    ),
    "roboflow yolo": (
        *("{}/images", write_yolo_labels, "{}/labels"),
        write_config(train="../train/images", val="../val/images", test="../test/images"),
    ),
    "windows yolo": (
        *("images/{}", write_yolo_labels, "labels/{}"),
        write_config(train=r"D:\set\images\train", val=r"[images\val]"),
    ),
    "cvat yolo": ("images/{}", write_yolo_labels, "labels/{}", write_image_lists),
    "label studio yolo": ("images/{}", write_yolo_labels, "labels/{}", write_class_list),
    "darknet": ("obj_{}_data", write_yolo_labels, "obj_{}_data", write_class_list),
}


def assert_crops_equal(label_set, directory, boxes):
    assert list(label_set.classes) == sorted({box.label for box in boxes})
    expected = crop_boxes(directory, sorted(boxes, key=lambda box: (box.label, box.file_name)))
    np.testing.assert_equal([sample.read_pixels() for sample in label_set.samples], expected)


def write_layout(root, name):
    image_pattern, write_labels, label_pattern, finish = LAYOUTS[name]
    splits = []
    for seed, split in enumerate(("train", "val")):
        directory = root / image_pattern.format(split)
        splits.append((directory, write_frames(directory, 2, seed)))
        write_labels(root / label_pattern.format(split), splits[-1][1])
    if finish:
        finish(root)
    return splits


@pytest.mark.parametrize("is_working_directory", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_exact_crops_of_each_split(name, is_working_directory, tmp_path, monkeypatch):
    train, val = write_layout(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    support, validation = read_training_sets(Path() if is_working_directory else tmp_path, None)
    assert_crops_equal(support, *train)
    assert_crops_equal(validation, *val)


def test_one_split_of_a_yolo_dataset_can_be_named(tmp_path):
    train, _ = write_layout(tmp_path, "ultralytics")
    assert_crops_equal(read_label_set(tmp_path / "images" / "train", "data"), *train)


def test_validation_split_that_repeats_the_training_images_is_ignored(tmp_path):
    write_layout(tmp_path, "ultralytics")
    path = write_yolo_config(tmp_path / "data.yaml", train="images/train", val="images/train")
    assert read_training_sets(path, None)[1] is None


@pytest.fixture
def boxes(tmp_path):
    return write_frames(tmp_path / "images", 2)


def read_coco_document(root, document):
    return read_label_set(write_text(root / "coco.json", json.dumps(document)), "support")


def test_coco_clips_boxes_and_reports_what_it_leaves_out(boxes, tmp_path):
    document = create_coco_document(boxes)
    crowd, empty, outside, overhanging, polygon, _ = document["annotations"]
    crowd["iscrowd"] = 1
    empty["bbox"][2] = 0
    outside["bbox"][0] = 150
    overhanging["bbox"] = [-5, 60.2, 15, 30]
    polygon |= {"bbox": [], "segmentation": [[3, 4, 9, 5, 6, 12]]}
    label_set = read_coco_document(tmp_path, document)
    expected = [
        boxes[3]._replace(x=0, y=60, width=10, height=10),
        boxes[4]._replace(x=3, y=4, width=6, height=8),
        boxes[5],
    ]
    assert_crops_equal(label_set, tmp_path / "images", expected)
    assert [note.partition(" (")[0] for note in label_set.notes] == [
        "Left out crowd boxes: 1",
        "Left out boxes with no pixel in the image: 2",
    ]


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"image_id": 9}, "annotation 2: no image has the id 9"),
        ("annotations", {"category_id": 99}, "annotation 2: no category has the id 99"),
        ("annotations", {"bbox": [1, 2, 3]}, "annotation 2: 'bbox' must be"),
        ("annotations", {"bbox": [1, 2, 3, None]}, "annotation 2: expected a number"),
        ("images", {"file_name": "absent.png"}, "image id 1: the image 'absent.png' does not"),
        ("images", {"id": 0}, r"images\[1\]: an earlier entry also has the id 0"),
    ],
)
def test_coco_errors_name_the_entry(section, change, message, boxes, tmp_path):
    document = create_coco_document(boxes)
    document[section][1] |= change
    with pytest.raises(EdgeAdaptError, match=message):
        read_coco_document(tmp_path, document)


@pytest.mark.parametrize("degrees", [0, 30, 90, 215.5])
def test_cvat_rotation_gives_the_extent_of_the_rotated_corners(degrees, boxes, tmp_path):
    box = boxes[0]._replace(x=40, y=20)
    center = complex(box.x + box.width / 2, box.y + box.height / 2)
    offsets = [complex(x * box.width, y * box.height) / 2 for x in (-1, 1) for y in (-1, 1)]
    corners = center + np.array(offsets) * np.exp(1j * np.radians(degrees))
    expected = (corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max())
    document = create_coco_document([box])
    document["annotations"][0] |= {"segmentation": [], "attributes": {"rotation": degrees}}
    assert read_coco_document(tmp_path, document).example.box[:4] == pytest.approx(expected)

    (file,) = write_voc(tmp_path / "Annotations", [box]).iterdir()
    attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    text = file.read_text().replace("</object>", f"<attributes>{attribute}</attributes></object>")
    label_set = read_label_set(write_text(file, text), "support")
    assert label_set.example.box[:4] == pytest.approx(expected)


@pytest.mark.parametrize(("rotation", "segmentation"), [("left", []), (45, [[0, 0, 9, 0, 9, 9]])])
def test_other_rotation_attributes_keep_the_box(rotation, segmentation, boxes, tmp_path):
    document = create_coco_document(boxes[:1])
    changes = {"segmentation": segmentation, "attributes": {"rotation": rotation}}
    document["annotations"][0] |= changes
    assert_crops_equal(read_coco_document(tmp_path, document), tmp_path / "images", boxes[:1])


def test_one_json_file_per_image_is_explained(boxes, tmp_path):
    for box in boxes:
        write_text((tmp_path / "images" / box.file_name).with_suffix(".json"), '{"shapes": []}')
    with pytest.raises(EdgeAdaptError, match="one label file per image"):
        read_label_set(tmp_path / "images", "support")


def test_box_with_two_labels_is_an_error(boxes, tmp_path):
    document = create_coco_document([*boxes, boxes[0]._replace(label=CLASSES[1])])
    with pytest.raises(EdgeAdaptError, match=r"annotation 7: .* in annotation 1\."):
        read_coco_document(tmp_path, document)


def test_normalized_coco_boxes_are_an_error(boxes, tmp_path):
    document = create_coco_document([box._replace(width=0.2, height=0.3) for box in boxes])
    with pytest.raises(EdgeAdaptError, match="Check the coordinates' units"):
        read_coco_document(tmp_path, document)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_box_follows_exif_orientation_whichever_size_is_stated(orientation, tmp_path):
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[5:15, 8:28] = np.random.default_rng(0).integers(1, 256, (10, 20, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    x, y, _, _ = upright.getbbox()
    for box, width, height in [((8, 5, 20, 10), 60, 40), ((x, y, 10, 20), 40, 60)]:
        document = create_coco_document([LabeledBox("a.png", CLASSES[0], *box)], width, height)
        (sample,) = read_coco_document(tmp_path, document).samples
        np.testing.assert_array_equal(sample.read_pixels(), upright.crop(upright.getbbox()))


def test_boxes_are_scaled_to_a_resized_image_but_not_to_another_shape(boxes, tmp_path):
    doubled = [LabeledBox(*box[:2], *(2 * value for value in box[2:])) for box in boxes]
    label_set = read_coco_document(tmp_path, create_coco_document(doubled, 300, 140))
    assert_crops_equal(label_set, tmp_path / "images", boxes)
    for width, height in [(300, 300), (70, 150)]:
        label_set = read_coco_document(tmp_path, create_coco_document(boxes[:1], width, height))
        with pytest.raises(EdgeAdaptError, match=f"annotation 1.*{width}x{height}.* is 150x70"):
            label_set.example.read_pixels()


def read_yolo_line(root, line, **entries):
    write_text(root / "labels" / "frame-0-0.txt", f"\n{line}")
    path = write_yolo_config(root / "data.yaml", train="images", **entries)
    return read_label_set(path, "support")


@pytest.mark.parametrize(
    ("line", "entries"),
    [
        ("1 0.2 0.3 0.2 0.4 0.97", {}),
        ("1.0\t0,2\t0,3\t0,2\t0,4", {}),
        ("1 0.1 0.1 0.3 0.2 0.2 0.5", {}),
        ("1 0.1 0.2 0.2 0.1 0.3 0.4 0.2 0.5", {}),
        ("1 0.2 0.3 0.2 0.4 0.9 0.9 2 0.8 0.8 2", {"kpt_shape": [2, 3]}),
    ],
)
def test_yolo_reads_scores_polygons_and_keypoints(line, entries, boxes, tmp_path):
    label_set = read_yolo_line(tmp_path, line, names="{1: no, 0: yes}", **entries)
    expected = LabeledBox("frame-0-0.png", "no", 15, 7, 30, 28)
    assert_crops_equal(label_set, tmp_path / "images", [expected])
    assert label_set.notes[0].startswith("Left out images without a box: 1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "has no class 3"),
        ("0 50 50 10 10", "coordinates must be fractions"),
        ("0 0.5 0.5", "expected a class index"),
        ("0 0.5 0.5 nan 0.1", "expected a number"),
    ],
)
def test_yolo_errors_name_the_line(line, message, boxes, tmp_path):
    with pytest.raises(EdgeAdaptError, match=f"frame-0-0.txt, line 2: .*{message}"):
        read_yolo_line(tmp_path, line)


def test_yolo_directories_without_class_names_are_not_classes(boxes, tmp_path):
    write_yolo_labels(tmp_path / "labels", boxes)
    with pytest.raises(EdgeAdaptError, match=r"no data\.yaml or classes\.txt"):
        read_label_set(tmp_path, "support")


def test_voc_leaves_out_difficult_boxes_and_tolerates_stale_names(boxes, tmp_path):
    first, second = sorted(write_voc(tmp_path / "Annotations", boxes).iterdir())
    first.write_text(first.read_text().replace(">0</diff", ">1</diff", 1).replace("frame-0", "x"))
    second.rename(second.with_name("renamed.xml"))
    label_set = read_label_set(tmp_path, "support")
    assert_crops_equal(label_set, tmp_path / "images", boxes[1:])
    assert label_set.notes == [f"Left out difficult boxes: 1 (first: {first}, object 1)."]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '[{"data": {}}]', "not a COCO file"),
        ("a.json", '{"images": [', "not valid JSON: .*line 1"),
        ("a.yaml", "train: images", "no 'names'"),
        ("a.yaml", "names: [a", "not valid YAML"),
        ("a.yaml", "names: [a]\ntrain: absent", "'absent' does not exist"),
        ("a.xml", "<annotations/>", "not a Pascal VOC file"),
        ("a.xml", "<annotation>", "not valid XML"),
        ("a.xlsx", "", "Save the sheet as CSV"),
    ],
)
def test_other_files_are_explained(name, text, message, tmp_path):
    with pytest.raises(EdgeAdaptError, match=message):
        read_label_set(write_text(tmp_path / name, text), "support")


def test_large_support_set_is_sampled_evenly_without_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr("edgeadapt.data.labels.reading.MAX_SUPPORT_IMAGES", 23)
    boxes = [
        LabeledBox(f"{index}.png", CLASSES[x % 2], x, 0, 9, 9)
        for index in range(30)
        for x in range(10)
    ]
    boxes += [LabeledBox("7.png", CLASSES[2], 20 + x, 0, 9, 9) for x in range(3)]
    for index in range(30):
        write_text(tmp_path / f"{index}.png", "not an image")
    support, _ = read_fit_sets(write_coco(tmp_path / "coco.json", boxes), None, seed=0)
    assert [len(support.classes[label]) for label in CLASSES] == [10, 10, 3]
    assert len(support.image_files) <= 3
    assert "Sampled 23 of 303" in support.notes[0]


def test_train_holds_out_whole_images(tmp_path):
    path = write_coco(tmp_path / "coco.json", write_frames(tmp_path, 20))
    dataset = scan_domains([path], None, None, seed=0)
    assert (len(dataset.source), len(dataset.validation)) == (54, 6)
    assert len({sample.path for sample, _ in dataset.validation}) == 2
