"""Parsing the `model` option."""

import shutil
from pathlib import Path

import pytest

from edgeadapt.models.loading.model_spec import ModelKind, parse_model_spec
from runtime_fixtures import FORMAT_1_BUNDLE, run_python


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "adapted")
    (tmp_path / "trained").mkdir()
    for name in ("lab.py", "lab.pt", "lab.ONNX"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("lab.py:build", ModelKind.PYTHON_FILE),
        ("adapted", ModelKind.BUNDLE),
        ("trained", ModelKind.DIRECTORY),
        ("lab.ONNX", ModelKind.ONNX),
        ("lab.pt", ModelKind.OTHER_FILE),
        ("lab.py", ModelKind.OTHER_FILE),
    ],
)
def test_parse_model_spec_recognizes_paths(text, kind):
    spec = parse_model_spec(text)
    assert spec.kind is kind
    assert spec.is_on_disk
    assert spec.to_absolute() == str(Path.cwd() / text)


@pytest.mark.parametrize(
    ("text", "library", "name"),
    [
        ("resnet18.tv_in1k", "timm", "resnet18.tv_in1k"),
        ("hf-hub:timm/resnet18.tv_in1k", "timm", "resnet18.tv_in1k"),
        ("torchvision:resnet18", "torchvision", "resnet18"),
    ],
)
def test_parse_model_spec_recognizes_library_names(text, library, name):
    spec = parse_model_spec(text)
    assert spec.kind is ModelKind.LIBRARY
    assert spec.library == library
    assert spec.name == name
    assert spec.to_absolute() == text


@pytest.mark.parametrize(
    ("url", "kind", "name"),
    [
        ("https://huggingface.co/microsoft/resnet-50", ModelKind.REPOSITORY, "microsoft/resnet-50"),
        ("https://hf.co/timm/resnet18.tv_in1k/tree/main", ModelKind.LIBRARY, "resnet18.tv_in1k"),
    ],
)
def test_parse_model_spec_accepts_the_url_of_a_model_page(url, kind, name):
    spec = parse_model_spec(url)
    assert (spec.kind, spec.name) == (kind, name)


def test_model_spec_and_dataset_scanning_do_not_import_torch():
    result = run_python(
        "import sys, edgeadapt.models.loading.model_spec, edgeadapt.data.class_names\n"
        "import edgeadapt.data.image_folder, edgeadapt.data.clustering\n"
        "assert 'torch' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr
