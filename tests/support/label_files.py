"""Write one list of boxes in each label format, without the product's code."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from runtime_fixtures import CLASSES, generate_images

FRAME_WIDTH = 150
FRAME_HEIGHT = 70


class LabeledBox(NamedTuple):
    file_name: str
    label: str
    x: int
    y: int
    width: int
    height: int


def write_frames(directory, frame_count, seed=0):
    """Write frames with one object of each class, and return their boxes."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    boxes = []
    for frame_index in range(frame_count):
        file_name = f"frame-{seed}-{frame_index}.png"
        frame = rng.integers(0, 256, (FRAME_HEIGHT, FRAME_WIDTH, 3), np.uint8)
        for class_index, label in enumerate(CLASSES):
            x = 50 * class_index + int(rng.integers(0, 18))
            y = int(rng.integers(0, 38))
            patch = generate_images(class_index, frame_count, seed)[frame_index, :25]
            frame[y : y + 25, x : x + 32] = patch
            boxes.append(LabeledBox(file_name, label, x, y, 32, 25))
        Image.fromarray(frame).save(directory / file_name)
    return boxes


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def create_coco_document(boxes, width=FRAME_WIDTH, height=FRAME_HEIGHT):
    image_ids = {name: index for index, name in enumerate(sorted({box[0] for box in boxes}))}
    category_ids = {label: 10 - index for index, label in enumerate(["unused", *CLASSES])}
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height}
            for name, image_id in image_ids.items()
        ],
        "categories": [{"id": key, "name": label} for label, key in category_ids.items()],
        "annotations": [
            {
                "id": number,
                "image_id": image_ids[box.file_name],
                "category_id": category_ids[box.label],
                "bbox": list(box[2:]),
                "iscrowd": 0,
            }
            for number, box in enumerate(boxes, 1)
        ],
    }


def write_coco(path, boxes, **size):
    return write_text(path, json.dumps(create_coco_document(boxes, **size)))


def write_yolo_labels(directory, boxes):
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, label, x, y, width, height in boxes:
        values = np.array([x + width / 2, y + height / 2, width, height])
        values /= [FRAME_WIDTH, FRAME_HEIGHT] * 2
        with (directory / file_name).with_suffix(".txt").open("a") as file:
            print(CLASSES.index(label), *(f"{value:.6f}" for value in values), file=file)


def write_yolo_config(path, /, **entries):
    lines = [f"{key}: {value}" for key, value in {"names": CLASSES, **entries}.items()]
    return write_text(path, "\n".join(lines))


def write_voc(directory, boxes):
    for file_name in {box.file_name for box in boxes}:
        objects = "".join(
            f"<object><name>{label}</name><difficult>0</difficult><bndbox><xmin>{x + 1}</xmin>"
            f"<ymin>{y + 1}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox>"
            "</object>"
            for name, label, x, y, width, height in boxes
            if name == file_name
        )
        size = f"<size><width>{FRAME_WIDTH}</width><height>{FRAME_HEIGHT}</height></size>"
        text = f"<annotation><filename>{file_name}</filename>{size}{objects}</annotation>"
        write_text((directory / file_name).with_suffix(".xml"), text)
    return directory


def write_box_csv(path, boxes):
    rows = [
        f"{name},{label},{x},{y},{x + width},{y + height}\n"
        for name, label, x, y, width, height in boxes
    ]
    return write_text(path, "filename,class,xmin,ymin,xmax,ymax\n" + "".join(rows))


def crop_boxes(directory, boxes):
    """Return the pixels of each box."""
    return [
        np.asarray(Image.open(directory / name))[y : y + height, x : x + width]
        for name, _, x, y, width, height in boxes
    ]
