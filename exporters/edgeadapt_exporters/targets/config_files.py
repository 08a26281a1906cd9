"""Write an inference server's model directory without losing the user's files or edits."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from edgeadapt_exporters.utils.filesystem import find_unused_path
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.atomic_files import write_file_atomically
from edgeadapt_runtime.utils.permissions import copy_permissions

# Identifies the directories that any release has generated, so this text must never change.
_GENERATED_HEADER = (
    "# Written by edgeadapt export. The next export keeps this file under a numbered name.\n"
)


def encode_label_file(labels: Sequence[str], separator: str, server_name: str) -> bytes:
    """Return the content of a label file: `labels` joined by `separator`, in UTF-8.

    Raises:
        EdgeAdaptError: A label contains `separator` or an unprintable character.
    """
    for label in labels:
        if separator in label or not label.isprintable():
            raise EdgeAdaptError(
                f"{server_name}'s label file cannot contain the class name {label!r}. "
                "Rename the class."
            )
    return (separator.join(labels) + "\n").encode()


def check_server_directory(directory: Path, config_name: str) -> None:
    """Raise `EdgeAdaptError` unless `directory` is absent, empty or previously generated."""
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing_path.is_dir():
        raise EdgeAdaptError(f"{existing_path} is not a directory. Choose another path.")
    header = _GENERATED_HEADER.encode()
    config_path = directory / config_name
    is_generated = config_path.is_file() and config_path.read_bytes().startswith(header)
    if not is_generated and directory.exists() and any(directory.iterdir()):
        raise EdgeAdaptError(
            f"{directory} contains files that export did not write. Choose another directory."
        )


def write_server_directory(
    directory: Path, config_name: str, config: str, files: Mapping[str, bytes]
) -> None:
    """Write `files` and then the configuration file, each atomically.

    An existing file with different content is kept under a numbered name, because the user may
    have edited it.

    Args:
        directory: An absent, empty or previously generated directory.
        config_name: File name of the configuration.
        config: Its content, to which a header comment is prepended.
        files: The content of the other files, by relative path.

    Raises:
        EdgeAdaptError: `directory` is not empty and has no generated configuration file.
    """
    check_server_directory(directory, config_name)
    header = _GENERATED_HEADER.encode()
    for relative_path, content in {**files, config_name: header + config.encode()}.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and (existing_content := path.read_bytes()) != content:
            backup_path = find_unused_path(path)
            write_file_atomically(backup_path, existing_content)
            copy_permissions(path, backup_path)
        write_file_atomically(path, content)
