"""Replace the files of a `private/` that is a symbolic link, for example to an encrypted volume.

The link's target cannot be swapped together with the bundle. The new and the previous version
therefore each link to a hidden subdirectory of the target. After the swap, the new files are copied
into the target itself. Every version links to its own, complete files at every step.
"""

import os
import shutil
from pathlib import Path

from edgeadapt_exporters.bundle.layout import PRIVATE_DIRECTORY
from edgeadapt_exporters.utils.filesystem import sync_directory_entries
from edgeadapt_runtime.utils.atomic_files import open_atomically
from edgeadapt_runtime.utils.permissions import copy_permissions

_NEW_SUBDIRECTORY = ".edgeadapt-new"
_PREVIOUS_PREFIX = ".edgeadapt-previous-"
_TEMPORARY_LINK = ".private.new"


def link_staged_files(staged_directory: Path, bundle_directory: Path, *, is_previous: bool) -> None:
    """Move a staged `private/` under the bundle's link target, and link to it.

    Args:
        staged_directory: A complete version that will become `bundle_directory` or its sibling,
            so that a relative link stays valid.
        bundle_directory: The current bundle, whose `private/` is a link.
        is_previous: Whether the version will become `NAME.previous`.
    """
    link_text = (bundle_directory / PRIVATE_DIRECTORY).readlink()
    staged_link = staged_directory / PRIVATE_DIRECTORY
    if not staged_link.exists():
        if not is_previous:
            staged_link.symlink_to(link_text, target_is_directory=True)
        return
    # A unique name keeps the files of a previous version that the user has renamed.
    link_text /= f"{_PREVIOUS_PREFIX}{os.urandom(8).hex()}" if is_previous else _NEW_SUBDIRECTORY
    files = staged_link.rename(staged_directory / _NEW_SUBDIRECTORY)
    # The link is created first, so that `remove_linked_files` finds a partial copy.
    staged_link.symlink_to(link_text, target_is_directory=True)
    subdirectory = bundle_directory / link_text
    subdirectory.mkdir(mode=0o700)
    _copy_directory_files(files, subdirectory)
    copy_permissions(files, subdirectory)
    shutil.rmtree(files)


def restore_link_target(bundle_directory: Path) -> None:
    """Copy the files of a bundle that was just swapped in to the original target, and relink it."""
    link = bundle_directory / PRIVATE_DIRECTORY
    if not link.is_symlink():
        return
    if link.readlink().name == _NEW_SUBDIRECTORY:
        _copy_directory_files(link, link.resolve().parent)
        temporary_link = bundle_directory / _TEMPORARY_LINK
        temporary_link.unlink(missing_ok=True)
        temporary_link.symlink_to(link.readlink().parent, target_is_directory=True)
        temporary_link.replace(link)
    if (link / _NEW_SUBDIRECTORY).exists():
        shutil.rmtree(link / _NEW_SUBDIRECTORY)


def remove_linked_files(discarded_directory: Path, bundle_directory: Path) -> None:
    """Delete the subdirectory that a discarded previous version links to, if it has one."""
    link = discarded_directory / PRIVATE_DIRECTORY
    if link.is_symlink() and link.readlink().name.startswith(_PREVIOUS_PREFIX):
        subdirectory = (bundle_directory / link.readlink()).resolve()
        # After a rollback, the current bundle uses the subdirectory.
        is_in_use = (bundle_directory / PRIVATE_DIRECTORY).resolve().is_relative_to(subdirectory)
        if subdirectory.exists() and not is_in_use:
            shutil.rmtree(subdirectory)


def _copy_directory_files(source_directory: Path, destination_directory: Path) -> None:
    for source in filter(Path.is_file, source_directory.iterdir()):
        destination = destination_directory / source.name
        with source.open("rb") as source_file, open_atomically(destination) as file:
            copy_permissions(source, Path(file.name))
            shutil.copyfileobj(source_file, file)
    sync_directory_entries(destination_directory)
