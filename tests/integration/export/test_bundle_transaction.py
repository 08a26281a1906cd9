"""A bundle is replaced atomically, and the user's files are never lost."""

import pytest

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_exporters.utils import filesystem
from runtime_fixtures import read_directory_contents, run_python
from support.cli import run_cli_expecting_error
from support.models import run_fit


@pytest.mark.parametrize("has_atomic_exchange", [True, False])
def test_fit_keeps_previous_bundle_and_user_files(
    has_atomic_exchange, bundle, source_model, support_directory, monkeypatch
):
    if not has_atomic_exchange:
        monkeypatch.setattr(filesystem, "_exchange_paths", lambda first, second: False)
    original_contents = read_directory_contents(bundle)
    user_files = {
        "notes.txt": b"a",
        "private/key": b"b",
        "extra/deep/x": b"c",
        "model.fp16.engine": b"e",
    }
    for name, content in user_files.items():
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle / name).write_bytes(content)
    previous = run_fit(support_directory, source_model, bundle, seed=1).previous
    assert read_directory_contents(previous) == original_contents
    assert not (bundle / "model.int8.onnx").exists()
    (previous / "notes.txt").write_bytes(b"d")
    run_fit(support_directory, source_model, bundle, seed=2)
    edgeadapt.export(bundle)
    assert read_directory_contents(bundle).items() >= {**user_files, "notes.txt.1": b"d"}.items()


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_failed_fit_leaves_bundle_unchanged(
    error_type, bundle, source_model, support_directory, monkeypatch
):
    def raise_error(*arguments):
        raise error_type

    monkeypatch.setattr("edgeadapt.workflows.fit.write_bundle_network", raise_error)
    original_contents = read_directory_contents(bundle)
    with pytest.raises(error_type):
        run_fit(support_directory, source_model, bundle, seed=1)
    assert read_directory_contents(bundle) == original_contents
    assert list(bundle.parent.iterdir()) == [bundle]


def test_export_removes_files_left_by_killed_process(bundle):
    original_contents = read_directory_contents(bundle)
    code = """
import os, sys
from edgeadapt_exporters import pipeline
pipeline.write_manifest = lambda *arguments: os._exit(9)
pipeline.export(sys.argv[1], precision="fp32")
"""
    assert run_python(code, bundle).returncode == 9
    assert read_directory_contents(bundle) == original_contents
    edgeadapt.export(bundle, precision="fp32")
    assert list(bundle.parent.iterdir()) == [bundle]


def test_export_rejects_locked_bundle(bundle):
    with filesystem.lock_path(bundle):
        assert "Another command" in run_cli_expecting_error("export", bundle)


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json", "photo.jpg"])
def test_fit_replaces_only_a_bundle(name, source_model, support_directory, tmp_path):
    user_file = tmp_path / "user" / name
    user_file.parent.mkdir()
    user_file.write_text("{}")
    for output_path in (user_file.parent, user_file):
        with pytest.raises(EdgeAdaptError, match="not a bundle"):
            run_fit(support_directory, source_model, output_path)
    assert user_file.read_text() == "{}"


def test_fit_rejects_output_inside_labeled_images(source_model, support_directory):
    with pytest.raises(EdgeAdaptError, match="is inside"):
        run_fit(support_directory, source_model, support_directory / "adapted")
    assert not (support_directory / "adapted").exists()
