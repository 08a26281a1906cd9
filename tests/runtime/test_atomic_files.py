"""Atomic file writes."""

import pytest

from edgeadapt_runtime.utils.atomic_files import (
    open_atomically,
    write_file_atomically,
    write_temporary_file,
)
from runtime_fixtures import read_directory_contents


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_open_atomically_keeps_old_content_on_error(error_type, tmp_path):
    path = tmp_path / "state"
    path.write_bytes(b"old")
    with pytest.raises(error_type), open_atomically(path) as file:
        file.write(b"partial")
        raise error_type
    assert read_directory_contents(tmp_path) == {"state": b"old"}


def test_write_file_atomically_removes_file_left_by_killed_process(tmp_path):
    (tmp_path / "state").write_bytes(b"old")
    (tmp_path / ".state.new").write_bytes(b"partial")
    write_file_atomically(tmp_path / "state", b"new")
    assert read_directory_contents(tmp_path) == {"state": b"new"}


def test_write_temporary_file_uses_unique_hidden_names(tmp_path):
    paths = [write_temporary_file(tmp_path, content) for content in (b"first", b"second")]
    assert [path.read_bytes() for path in paths] == [b"first", b"second"]
    assert all(path.name.startswith(".") for path in paths)
