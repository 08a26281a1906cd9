"""Time the label readers on 100,000 boxes, and pycocotools on the same COCO file.

python benchmarks/label_readers.py

Each reader runs in a new process. The image files are empty, so decoding one would fail.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGE_COUNT = 14_286
BOXES_PER_IMAGE = 7
CLASS_NAMES = [f"class {index}" for index in range(80)]
POLYGON_POINT_COUNT = 30
REPEAT_COUNT = 2
MEASUREMENT_CODE = """
import pathlib, re, sys, time
{}
start_time = time.perf_counter()
count = {}
seconds = time.perf_counter() - start_time
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(count, seconds, int(peak) / 1024)
"""
OUR_CODE = MEASUREMENT_CODE.format(
    "from edgeadapt.data.labels.reading import read_label_set",
    "len(read_label_set(sys.argv[1], 'support').samples)",
)
PEER_CODE = MEASUREMENT_CODE.format(
    "from pycocotools.coco import COCO", "len(COCO(sys.argv[1]).anns)"
)
READERS = {
    "pycocotools": (PEER_CODE, "coco.json"),
    "COCO": (OUR_CODE, "coco.json"),
    "CSV": (OUR_CODE, "boxes.csv"),
    "YOLO": (OUR_CODE, "data.yaml"),
    "Pascal VOC": (OUR_CODE, "Annotations"),
}


def write_dataset(root: Path) -> None:
    """Write the same random boxes in each format. COCO also gets polygons, as the original has."""
    rng = random.Random(0)
    for name in ("images", "labels", "Annotations"):
        (root / name).mkdir()
    images = []
    annotations = []
    rows = ["filename,class,xmin,ymin,xmax,ymax\n"]
    polygon = [round(rng.uniform(0, 480), 2) for _ in range(2 * POLYGON_POINT_COUNT)]
    for index in range(IMAGE_COUNT):
        name = f"{index:06}"
        images.append({"id": index, "file_name": f"{name}.jpg", "width": 640, "height": 480})
        lines = []
        objects = []
        for x in rng.sample(range(500), BOXES_PER_IMAGE):
            y = rng.randrange(400)
            class_index = rng.randrange(len(CLASS_NAMES))
            ids = {"id": len(annotations), "image_id": index, "category_id": class_index}
            annotations.append(ids | {"bbox": [x, y, 80, 60], "segmentation": [polygon]})
            rows.append(f"{name}.jpg,{CLASS_NAMES[class_index]},{x},{y},{x + 80},{y + 60}\n")
            lines.append(f"{class_index} {(x + 40) / 640:f} {(y + 30) / 480:f} 0.125 0.125\n")
            objects.append(
                f"<object><name>{CLASS_NAMES[class_index]}</name><bndbox><xmin>{x + 1}</xmin><ymin>"
                f"{y + 1}</ymin><xmax>{x + 80}</xmax><ymax>{y + 60}</ymax></bndbox></object>"
            )
        (root / "images" / f"{name}.jpg").touch()
        (root / "labels" / f"{name}.txt").write_text("".join(lines))
        (root / "Annotations" / f"{name}.xml").write_text(
            f"<annotation>{''.join(objects)}</annotation>"
        )
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / "coco.json").write_text(json.dumps(document))
    (root / "boxes.csv").write_text("".join(rows))
    (root / "data.yaml").write_text(f"train: images\nnames: {CLASS_NAMES}\n")


def measure_reader(code: str, path: Path) -> tuple[float, float]:
    """Return the seconds and the peak resident megabytes of one run."""
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    count, seconds, megabytes = output.splitlines()[-1].split()
    assert int(count) == IMAGE_COUNT * BOXES_PER_IMAGE
    return float(seconds), float(megabytes)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_dataset(root)
        print(f"coco.json has {(root / 'coco.json').stat().st_size / 2**20:.0f} MB")
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in READERS}
        for _ in range(REPEAT_COUNT):
            for name, (code, relative_path) in READERS.items():
                results[name].append(measure_reader(code, root / relative_path))
    for name, runs in results.items():
        seconds, megabytes = map(statistics.mean, zip(*runs, strict=True))
        print(f"{name:12} {seconds:5.1f} s {megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
