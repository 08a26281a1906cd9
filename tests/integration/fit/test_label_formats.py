"""Each label format through the public functions."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import edgeadapt
from edgeadapt.data.class_mapping import match_classes
from edgeadapt.data.dataset import load_dataset
from edgeadapt.data.labels.reading import read_label_set
from edgeadapt.data.scenes import group_scenes
from edgeadapt.evaluation.cross_validation import assign_folds, create_holdout_groups
from edgeadapt.methods.centroids import compute_leave_group_out_logits
from edgeadapt.workflows.fleet.cameras import Camera
from edgeadapt_runtime import Classifier, EdgeAdaptError
from edgeadapt_runtime.image.preprocessing import Preprocessing
from runtime_fixtures import CLASSES, IMAGE_SIZE, run_python
from support.cli import run_cli_json
from support.datasets import write_class_directories
from support.label_files import (
    crop_boxes,
    write_box_csv,
    write_coco,
    write_frames,
    write_text,
    write_voc,
    write_yolo_config,
    write_yolo_labels,
)
from support.models import run_fit


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A directory with the same training boxes in each format, and those boxes."""
    root = tmp_path_factory.mktemp("dataset")
    boxes = write_frames(root / "images" / "train", 5)
    write_yolo_labels(root / "labels" / "val", write_frames(root / "images" / "val", 4, seed=1))
    write_yolo_labels(root / "labels" / "train", boxes)
    write_yolo_config(root / "data.yaml", train="images/train", val="images/val")
    write_yolo_config(root / "train.yaml", train="images/train")
    write_coco(root / "coco.json", boxes[::-1])
    write_box_csv(root / "boxes.csv", boxes)
    write_voc(root / "Annotations", boxes)
    return root, boxes


def fit_model_bytes(support, model, out, **options):
    return (run_fit(support, model, out, **options).bundle / "model.onnx").read_bytes()


def test_same_images_give_same_bundle(dataset, model_with_shifted_statistics, tmp_path):
    root, boxes = dataset
    crops = crop_boxes(root / "images" / "train", boxes)
    rows = []
    for box, crop in zip(boxes, crops, strict=True):
        (tmp_path / "crops" / box.label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(crop).save(tmp_path / "crops" / box.label / box.file_name)
        rows.append(f"crops/{box.label}/{box.file_name},{box.label}\n")
    labels = [box.label for box in boxes]
    sources = [
        tmp_path / "crops",
        write_text(tmp_path / "labels.csv", "".join(reversed(rows))),
        edgeadapt.LabeledImages(np.stack(crops)[..., ::-1], labels, color="bgr"),
    ]
    model = model_with_shifted_statistics
    assert len({fit_model_bytes(source, model, tmp_path / "out") for source in sources}) == 1
    # Boxes differ from their crops only in cross-validation, which `lccs` does not use.
    models = {
        fit_model_bytes(source, model, tmp_path / "out", method="lccs")
        for source in (tmp_path / "crops", root / "coco.json")
    }
    assert len(models) == 1


def test_same_boxes_give_same_bundle(dataset, model_with_shifted_statistics, tmp_path):
    root, _ = dataset
    models = {
        fit_model_bytes(
            root / name, model_with_shifted_statistics, tmp_path / "out", box_margin=0.1
        )
        for name in ("coco.json", "train.yaml", "Annotations", "boxes.csv")
    }
    assert len(models) == 1


def test_bundle_crops_boxes_as_fit_did(dataset, source_model, tmp_path):
    root, boxes = dataset
    options = {"box_margin": 0.25, "report_pictures": True}
    result = run_fit(root / "data.yaml", source_model, tmp_path / "out", **options)
    assert (result.verdict.basis, result.verdict.count, result.verdict.scenes) == (
        "validation",
        12,
        4,
    )
    assert result.shots == dict.fromkeys(CLASSES, 5)
    for path in result.bundle.iterdir():
        assert path.is_dir() or b"frame-0" not in path.read_bytes()
    assert str(root) not in result.report.read_text()

    name, label, x, y, _, _ = boxes[1]
    frame = root / "images" / "train" / name
    expected = np.asarray(Image.open(frame))[max(y - 6, 0) : y + 31, x - 8 : x + 40]
    with Classifier(result.bundle, color="rgb", backend="cpu") as classifier:
        (prediction,) = classifier.predict_boxes(frame, [boxes[1][2:]], layout="xywh")
        np.testing.assert_array_equal(prediction.scores, classifier.predict(expected).scores)
        sample = read_label_set(root / "data.yaml", "support").classes[label][0]
        actual = sample.preprocess(classifier.preprocessing)
        np.testing.assert_array_equal(actual, classifier.preprocess(expected))

    refit = edgeadapt.fit(
        root / "coco.json", source_model, weights=result.bundle, out=tmp_path / "new", method="lccs"
    )
    assert refit.preprocessing.box_margin == 0.25


def test_boxes_of_one_image_stay_in_one_fold(dataset):
    label_set = read_label_set(dataset[0] / "coco.json", "support")
    shots = load_dataset(label_set, match_classes(label_set, []), Preprocessing(32, 32), seed=0)
    group_ids = create_holdout_groups(shots.targets, group_scenes(shots), source_class_count=0)
    folds = assign_folds(shots.targets, group_ids, 5)
    pairs = {(item.path, fold) for item, fold in zip(shots.samples, folds.tolist(), strict=True)}
    assert len(pairs) == len(folds.unique()) == 5

    features = torch.randn(len(shots), 8)
    logits = compute_leave_group_out_logits(features, shots.targets, group_ids)
    features[(group_ids == group_ids[0]) & (shots.targets != shots.targets[0])] = 1
    changed = compute_leave_group_out_logits(features, shots.targets, group_ids)
    torch.testing.assert_close(changed[0], logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("frame_count", [1, 2])
def test_fit_accepts_boxes_of_few_frames(frame_count, model_with_shifted_statistics, tmp_path):
    path = write_coco(tmp_path / "coco.json", write_frames(tmp_path, frame_count))
    verdict = run_fit(path, model_with_shifted_statistics, tmp_path / "out").verdict
    if frame_count == 1:
        assert (verdict.count, verdict.recommendation) == (0, "label more")
    else:
        assert (verdict.count, verdict.scenes) == (6, 2)


def test_repeated_boxes_do_not_chain_all_frames_into_one_scene(tmp_path):
    boxes = write_frames(tmp_path, 20)
    label_set = read_label_set(write_coco(tmp_path / "coco.json", boxes), "support")
    shots = load_dataset(label_set, match_classes(label_set, []), Preprocessing(32, 32), seed=0)
    shots.images[shots.targets == 0] = shots.images[0].clone()
    assert 5 <= len(group_scenes(shots).unique()) < 20


def test_eval_reads_boxes_without_torch(dataset, exported_bundle):
    root, boxes = dataset
    code = (
        "import sys, edgeadapt\n"
        "results = [edgeadapt.evaluate(sys.argv[1], data=p, backend='cpu') for p in sys.argv[2:]]\n"
        "print([(item.count, item.accuracy) for item in results], 'torch' in sys.modules)"
    )
    paths = [root / name for name in ("coco.json", "data.yaml", "Annotations", "boxes.csv")]
    output = run_python(code, exported_bundle, *paths)
    assert output.stdout == "[(15, 1.0), (12, 1.0), (15, 1.0), (15, 1.0)] False\n", output.stderr

    images = list(map(Image.fromarray, crop_boxes(root / "images" / "train", boxes)))
    data = edgeadapt.LabeledImages(images, [CLASSES[0]] * len(images))
    assert edgeadapt.evaluate(exported_bundle, data=data, backend="cpu").accuracy == 1 / 3


def test_train_and_compare_use_the_splits(dataset, custom_model_args, tmp_path):
    path = dataset[0] / "data.yaml"
    options = ["--data", path, *custom_model_args]
    trained = run_cli_json("train", *options, "--epochs", 1, "--out", tmp_path / "trained")
    assert (trained["image_count"], trained["validation_image_count"]) == (15, 12)
    options += ["--classes", ",".join(CLASSES), "--methods", "source", "--draws", 1]
    compared = run_cli_json("compare", "--support", path, "--shots", 2, *options)
    assert (compared["shots"], compared["count"]) == (6, 12)


def test_fit_inherits_the_box_margin_of_train(dataset, custom_model_args, tmp_path):
    path = dataset[0] / "coco.json"
    weights = set()
    for margin in (0, 0.25):
        out = tmp_path / f"trained-{margin}"
        options = ["--epochs", 1, "--box-margin", margin, "--out", out]
        run_cli_json("train", "--data", path, *custom_model_args, *options)
        weights.add((out / "model.safetensors").read_bytes())
    assert len(weights) == 2
    model = custom_model_args[custom_model_args.index("--model") + 1]
    result = edgeadapt.fit(path, model, weights=out, out=tmp_path / "out", method="lccs")
    assert result.preprocessing.box_margin == 0.25


def test_split_class_directories_give_a_validation_set(source_model, tmp_path):
    write_class_directories(tmp_path / "data" / "Train", dict.fromkeys(CLASSES, 3))
    write_class_directories(tmp_path / "data" / "valid", dict.fromkeys(CLASSES, 2), seed=1)
    write_text(tmp_path / "data" / "test" / "unlabelled.jpg", "")
    result = run_fit(tmp_path / "data", source_model, tmp_path / "out", method="lccs")
    assert (sum(result.shots.values()), result.verdict.count) == (9, 6)


def test_fleet_camera_files_suffice_to_read_its_labels(dataset, tmp_path):
    shutil.copytree(dataset[0], tmp_path / "gate" / "shots")
    camera = Camera(tmp_path / "gate", tmp_path / "out", "key", use_unlabeled=True)
    expected = {path for path in (tmp_path / "gate").rglob("*") if path.is_file()}
    assert set(camera.files.values()) == expected

    image = dataset[0] / "images" / "train" / "frame-0-0.png"
    write_text(tmp_path / "yard" / "shots" / "labels.csv", f"file,label\n{image},x")
    with pytest.raises(EdgeAdaptError, match="outside it"):
        Camera(tmp_path / "yard", tmp_path / "out", "key", use_unlabeled=True)


def test_fit_does_not_delete_images_that_labels_name(bundle, source_model, tmp_path):
    previous = shutil.copytree(bundle, bundle.with_name(f"{bundle.name}.previous"))
    boxes = write_frames(previous / "frames", 2)
    boxes = [box._replace(file_name=str(previous / "frames" / box.file_name)) for box in boxes]
    with pytest.raises(EdgeAdaptError, match="would be deleted"):
        run_fit(write_coco(tmp_path / "coco.json", boxes), source_model, bundle)


IMAGES = np.zeros((2, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)


@pytest.mark.parametrize(
    ("support", "message"),
    [
        ((IMAGES, CLASSES[:2]), r"must be a path, or edgeadapt.LabeledImages\(images, labels\)"),
        (edgeadapt.LabeledImages(IMAGES, CLASSES[:2]), r"support\[0\] is an array.*color='bgr'"),
        (edgeadapt.LabeledImages(IMAGES, CLASSES, "rgb"), "2 images, but 3 labels"),
        (edgeadapt.LabeledImages(IMAGES, np.eye(2), "rgb"), "must be one class name"),
        (edgeadapt.LabeledImages(IMAGES / 2, CLASSES[:2], "rgb"), r"support\[0\]: .* float64"),
    ],
)
def test_invalid_images_in_memory_are_explained(support, message, source_model, tmp_path):
    with pytest.raises(EdgeAdaptError, match=message):
        run_fit(support, source_model, tmp_path / "out")
