"""Replacing a directory keeps its previous version, its permissions and a linked `private/`."""

import contextlib
import itertools
import json
import os
import shutil
import stat
import sys
from functools import partial

import pytest

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_exporters.bundle.layout import CLIENT_FILES
from edgeadapt_exporters.bundle.transaction import replace_bundle_atomically
from edgeadapt_exporters.utils import filesystem
from runtime_fixtures import FORMAT_1_BUNDLE, FORMAT_2_BUNDLE, read_directory_contents
from support.models import run_fit

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")

VERSIONED_FILES = ("model.onnx", "private/network.safetensors", "private/samples.safetensors")


def write_version(directory, version):
    """Replace `directory` with a minimal bundle whose files contain `version`."""
    with replace_bundle_atomically(directory, keep_previous=True) as staging_directory:
        (staging_directory / "private").mkdir()
        for name in VERSIONED_FILES:
            (staging_directory / name).write_text(version)


def read_version(directory):
    (version,) = {(directory / name).read_text() for name in VERSIONED_FILES}
    return version


def link_private_directory(bundle, target):
    (bundle / "private").rename(target)
    (bundle / "private").symlink_to(os.path.relpath(target, bundle))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_repeated_deployment_keeps_previous_model(tmp_path):
    first_bundle = shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "first")
    second_bundle = shutil.copytree(FORMAT_2_BUNDLE, tmp_path / "second")
    edgeadapt.export(first_bundle, precision="fp32", deploy=tmp_path / "deploy")
    expected = read_directory_contents(tmp_path / "deploy")
    for precision in ("int8", "int8", "fp32"):
        edgeadapt.export(second_bundle, precision=precision, deploy=tmp_path / "deploy")
        assert read_directory_contents(tmp_path / "deploy.previous") == expected
    assert set(read_directory_contents(tmp_path / "deploy")) == {
        "manifest.json",
        "model.onnx",
        *CLIENT_FILES,
    }


def test_deployment_keeps_private_files_of_user(tmp_path):
    deploy_directory = tmp_path / "deploy"
    user_files = {"private/report.json": b"a", "private/findings.json": b"b"}
    for index, source in enumerate([FORMAT_1_BUNDLE, FORMAT_2_BUNDLE] * 2):
        bundle = shutil.copytree(source, tmp_path / str(index))
        edgeadapt.export(bundle, precision="fp32", deploy=deploy_directory)
        if index == 0:
            (deploy_directory / "private").mkdir(mode=0o700)
            for name, content in user_files.items():
                (deploy_directory / name).write_bytes(content)
        assert read_directory_contents(deploy_directory).items() >= user_files.items()
        assert get_mode(deploy_directory / "private") == 0o700


def test_commands_never_delete_input_in_previous_version(bundle, source_model, support_directory):
    previous = shutil.copytree(bundle, bundle.with_name("adapted.previous"))
    expected = read_directory_contents(bundle.parent)
    for weights in (previous, previous / "private" / "network.safetensors"):
        with pytest.raises(EdgeAdaptError, match=r"would be deleted.*Rename adapted\.previous"):
            run_fit(support_directory, source_model, bundle, weights=weights)
    assert read_directory_contents(bundle.parent) == expected
    shutil.rmtree(bundle / "private")
    with pytest.raises(EdgeAdaptError, match=r"would replace .*adapted\.previous"):
        edgeadapt.export(previous, deploy=bundle)


def test_fit_and_export_keep_mode_and_owner(bundle, source_model, support_directory):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path in (bundle, *bundle.rglob("*")):
        path.chmod(0o750 if path.is_dir() else 0o600)
        os.chown(path, *owner)
        os.utime(path, (0, 0))
    previous = run_fit(support_directory, source_model, bundle, method="lccs").previous
    edgeadapt.export(bundle, precision="fp16")  # Adds a file that has no predecessor.
    for path in (bundle, previous, *bundle.rglob("*"), *previous.rglob("*")):
        assert get_mode(path) == (0o750 if path.is_dir() else 0o600), path
        assert (path.stat().st_uid, path.stat().st_gid) == owner, path
        assert path.stat().st_mtime > 0


def test_new_bundle_closes_only_private_directory(exported_bundle, tmp_path):
    (tmp_path / "default").mkdir()
    assert get_mode(exported_bundle) == get_mode(tmp_path / "default")
    assert get_mode(exported_bundle / "private") == 0o700


def test_fit_and_export_write_through_linked_private_directory(
    bundle, source_model, support_directory, tmp_path
):
    volume = tmp_path / "volume"
    link_private_directory(bundle, volume)
    (volume / "key").write_text("user data")
    original_weights = (volume / "network.safetensors").read_bytes()
    previous = run_fit(support_directory, source_model, bundle, method="lccs").previous
    edgeadapt.export(bundle, precision="fp32")
    assert os.fspath((bundle / "private").readlink()) == "../volume"
    assert json.loads((volume / "report.json").read_text())["method"] == "lccs"
    assert (volume / "key").read_text() == "user data"
    assert (previous / "private").resolve().is_relative_to(volume)
    assert (previous / "private" / "network.safetensors").read_bytes() == original_weights
    volume.rename(tmp_path / "unmounted")
    with pytest.raises(EdgeAdaptError, match=r"links to \.\./volume"):
        run_fit(support_directory, source_model, bundle)


def test_rollback_of_linked_bundle_keeps_both_versions(tmp_path):
    bundle = tmp_path / "adapted"
    write_version(bundle, "1")
    link_private_directory(bundle, tmp_path / "volume")
    write_version(bundle, "2")
    bundle.rename(tmp_path / "rejected")
    (tmp_path / "adapted.previous").rename(bundle)
    for version in "34":
        write_version(bundle, version)
    names = ("rejected", "adapted.previous", "adapted")
    assert [read_version(tmp_path / name) for name in names] == ["2", "3", "4"]


def run_until_killed(function, operation_index):
    """Simulate a kill: fail one file operation and all later ones. Return whether any failed."""
    indices = itertools.count()

    def run_operation(operation, *arguments, **options):
        if next(indices) >= operation_index:
            raise SystemExit
        return operation(*arguments, **options)

    operations = [
        (os, name) for name in ("rename", "replace", "mkdir", "rmdir", "unlink", "symlink")
    ]
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
        for module, name in (*operations, (filesystem, "_exchange_paths")):
            patch.setattr(module, name, partial(run_operation, getattr(module, name)))
        function()
        return False
    return True


@pytest.mark.parametrize(("is_linked", "has_atomic_exchange"), [(True, True), (False, False)])
def test_kill_at_any_operation_loses_no_version(
    is_linked, has_atomic_exchange, tmp_path, monkeypatch
):
    if not has_atomic_exchange:
        monkeypatch.setattr(filesystem, "_exchange_paths", lambda first, second: False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for operation_index in itertools.count():
        root = tmp_path / str(operation_index)
        bundle = root / "adapted"
        previous = root / "adapted.previous"
        write_version(bundle, "1")
        if is_linked:
            link_private_directory(bundle, root / "volume")
        write_version(bundle, "2")
        (bundle / "notes.txt").touch()
        was_killed = run_until_killed(partial(write_version, bundle, "3"), operation_index)
        is_replaced = bundle.exists() and read_version(bundle) == "3"
        if is_replaced:
            assert read_version(previous) == "2"

        # Repeating the current version must recover, and leave the previous one in place.
        write_version(bundle, "3" if is_replaced else "2")
        assert read_version(previous) == ("2" if is_replaced else "1")
        assert (bundle / "notes.txt").exists()
        assert (bundle / "private").is_symlink() == is_linked
        assert not list(root.glob(".*"))
        assert len(list(root.rglob("samples.safetensors"))) == 2
        if not was_killed:
            break
    assert is_replaced
    assert operation_index > 10
