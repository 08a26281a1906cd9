"""Read Pascal VOC: one XML file per image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from edgeadapt.data.bounding_box import BoundingBox
from edgeadapt.data.labels.image_paths import find_images, list_subdirectories, normalize_path
from edgeadapt.data.labels.records import (
    UNSPLIT,
    Record,
    Skipped,
    Splits,
    create_record_error,
    parse_image_size,
    parse_number,
    parse_rotation,
    parse_split,
    read_label_bytes,
    read_label_text,
)
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import summarize_error


def list_voc_files(directory: Path) -> list[Path]:
    """Return the XML files in a directory tree, without hidden ones."""
    return [
        path
        for path in sorted(directory.rglob("*.xml", case_sensitive=False))
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]


def read_voc(path: Path) -> Splits:
    """Return the objects of one XML file, or of all those in a directory tree.

    The splits are those of `ImageSets/Main` beside the directory, or else its subdirectories.
    """
    if not path.is_dir():
        return {UNSPLIT: _iter_records([path], path.parent, UNSPLIT)}
    files = list_voc_files(path)
    if list_files := _find_split_lists(path):
        return {
            split: _iter_listed_records(list_file, files, path, split)
            for split, list_file in list_files.items()
        }
    groups = defaultdict(list)
    for file in files:
        groups[parse_split(file.relative_to(path).parts[0])].append(file)
    return {split: _iter_records(group, path, split) for split, group in groups.items()}


def _find_split_lists(directory: Path) -> dict[str, Path]:
    if directory.absolute().name.lower() != "annotations":
        return {}
    image_sets = list_subdirectories(normalize_path(directory / ".."), names=["imagesets"])
    # In reverse order, train.txt replaces trainval.txt.
    paths = sorted((path for item in image_sets for path in item.glob("Main/*.txt")), reverse=True)
    return {parse_split(path.stem): path for path in paths if parse_split(path.stem)}


def _iter_listed_records(
    list_file: Path, files: Sequence[Path], directory: Path, split: str
) -> Iterator[Record | Skipped]:
    files_by_id = {file.relative_to(directory).with_suffix("").as_posix(): file for file in files}
    listed_files = []
    for number, line in enumerate(read_label_text(list_file).splitlines(), 1):
        if image_id := line.strip().replace("\\", "/"):
            if image_id not in files_by_id:
                problem = f"{directory / image_id}.xml does not exist. Add it, or remove the line."
                raise create_record_error(list_file, f"line {number}", problem)
            listed_files.append(files_by_id[image_id])
    yield from _iter_records(listed_files, directory, split)


def _iter_records(files: Sequence[Path], directory: Path, split: str) -> Iterator[Record | Skipped]:
    entries = []
    references = {}
    fallback_names = {}
    for file in files:
        root = _parse_file(file)
        # Files are often renamed in pairs after labelling, which leaves <filename> stale.
        name = file.relative_to(directory).with_suffix("").as_posix()
        references[name] = (file, "")
        if file_name := root.findtext("filename", "").strip():
            fallback_names[name] = file_name
        entries += [(name, entry) for entry in _iter_objects(file, root)]
    images = find_images(references, directory, split, fallback_names)
    for name, entry in entries:
        yield entry._replace(image=images[name]) if isinstance(entry, Record) else entry


def _parse_file(file: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_label_bytes(file).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise EdgeAdaptError(f"{file} is not valid XML: {summarize_error(error)}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise EdgeAdaptError(
            f"{file} is not a Pascal VOC file, because its root is <{root.tag}>. Export the labels "
            "as Pascal VOC, COCO, YOLO or CSV."
        )
    return root


def _iter_objects(file: Path, root: ElementTree.Element) -> Iterator[Record | Skipped]:
    """Yield the objects of one file. Their `image` is not resolved yet."""
    width = root.findtext("size/width", "").strip()
    height = root.findtext("size/height", "").strip()
    size = parse_image_size(width, height, file, "<size>")
    elements = root.findall("object")
    if not elements:
        yield Skipped(file, "", "images without a box")
    for number, element in enumerate(elements, 1):
        location = f"object {number}"
        if element.findtext("difficult", "").strip().lower() in ("1", "true"):
            yield Skipped(file, location, "difficult boxes")
            continue
        corners = []
        for tag in ("xmin", "ymin", "xmax", "ymax"):
            if (text := element.findtext(f"bndbox/{tag}")) is None:
                raise create_record_error(file, location, f"<bndbox> has no <{tag}>.")
            corners.append(parse_number(text, file, location))
        left, top, right, bottom = corners
        # VOC counts pixels from 1, and includes the last one.
        box = BoundingBox(left - 1, top - 1, right, bottom, size)
        rotation = element.findtext("attributes/attribute[name='rotation']/value", "0")
        box = box.enclose_rotation(parse_rotation(rotation))
        yield Record(file, location, file, element.findtext("name", ""), box)
