"""Replace a bundle or a trained model atomically, and keep the replaced one as `NAME.previous`."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgeadapt_exporters.bundle.layout import (
    BUNDLE_LAYOUT,
    PRIVATE_DIRECTORY,
    DirectoryLayout,
    list_user_files,
)
from edgeadapt_exporters.bundle.private_link import (
    link_staged_files,
    remove_linked_files,
    restore_link_target,
)
from edgeadapt_exporters.utils.filesystem import (
    copy_files,
    find_unused_path,
    get_previous_path,
    lock_path,
    swap_directories,
    sync_directory_tree,
)
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.permissions import (
    check_writable,
    copy_permissions,
    restrict_to_owner,
)


@contextlib.contextmanager
def replace_bundle_atomically(
    directory: Path,
    *,
    keep_previous: bool,
    input_paths: Iterable[Path] = (),
    layout: DirectoryLayout = BUNDLE_LAYOUT,
) -> Iterator[Path]:
    """Yield a staging directory that replaces `directory` if the block exits without an exception.

    `directory` is locked for the duration of the block, and whatever a killed process left behind
    is recovered or removed first. The user's own files move from the old version to the new one,
    which also inherits the old one's permissions and a linked `private/`.

    Args:
        directory: An existing directory of `layout`, an empty directory or an unused path.
        keep_previous: Keep the replaced version as `NAME.previous`. An existing `NAME.previous` is
            replaced only if the model changes, so repeating a command does not lose it.
        input_paths: The files and directories that the command reads.
        layout: The kind of directory.

    Yields:
        An empty directory in which to write the new version.

    Raises:
        EdgeAdaptError: `directory` is locked, or `check_replaceable` rejects it.
    """
    directory = directory.resolve()
    _check_working_directory(directory)
    transaction = _Transaction(directory, layout)
    with lock_path(directory):
        transaction.clean_up()
        check_replaceable(directory, layout, keep_previous=keep_previous, input_paths=input_paths)
        try:
            staging_directory = transaction.create_staging_directory()
            yield staging_directory
            transaction.commit(staging_directory, keep_previous)
        finally:
            transaction.clean_up()


def check_replaceable(
    directory: Path, layout: DirectoryLayout, *, keep_previous: bool, input_paths: Iterable[Path]
) -> None:
    """Check that `replace_bundle_atomically` can run with these arguments and lose no file.

    Raises:
        EdgeAdaptError: A path that would be replaced is not of `layout` or contains the working
            directory, `NAME.previous` contains an input, or `private/` is a broken link.
        PermissionError: A directory that would be replaced is read-only.
    """
    directory = directory.resolve()
    _check_directory(directory, layout)
    private_directory = directory / PRIVATE_DIRECTORY
    if private_directory.is_symlink() and not private_directory.is_dir():
        raise EdgeAdaptError(
            f"{private_directory} links to {private_directory.readlink()}, which is not a "
            "directory. Mount or create it, or remove the link."
        )
    if not keep_previous or not layout.matches(directory):
        return
    previous_directory = get_previous_path(directory)
    _check_directory(previous_directory, layout)
    for path in input_paths:
        if path.resolve().is_relative_to(previous_directory):
            raise EdgeAdaptError(
                f"The input {path} would be deleted, because the {layout.name} in {directory} "
                f"would replace {previous_directory.name}. Rename {previous_directory.name}, or "
                "choose another directory for the output."
            )


class _Transaction:
    """The steps of one replacement. `clean_up` completes or reverts it after any of them."""

    def __init__(self, directory: Path, layout: DirectoryLayout) -> None:
        self._directory = directory
        self._layout = layout
        self._previous_directory = get_previous_path(directory)
        # Incomplete versions, and those being deleted. It never contains a file of the user's.
        self._work_directory = self._get_hidden_sibling("deleted")
        # The complete new version before the swap, and the replaced one after it.
        self._new_directory = self._get_hidden_sibling("new")
        # The replaced version between two renames, on systems with no atomic exchange.
        self._swap_directory = self._get_hidden_sibling("old")
        # The former `NAME.previous`, until the swap has succeeded.
        self._oldest_directory = self._get_hidden_sibling("oldest")

    def create_staging_directory(self) -> Path:
        """Create an empty directory that other users cannot reach."""
        self._work_directory.mkdir(mode=0o700)
        staging_directory = self._work_directory / "new"
        staging_directory.mkdir()
        return staging_directory

    def commit(self, staging_directory: Path, keep_previous: bool) -> None:
        """Swap in the new version."""
        self._finalize_version(staging_directory, is_previous=False)
        # Before the swap, so that the new version is never visible without the previous one.
        if keep_previous and self._layout.matches(self._directory):
            is_repeat = self._has_current_model(staging_directory)
            if not (is_repeat and self._layout.matches(self._previous_directory)):
                self._write_previous_version()
        staging_directory.rename(self._new_directory)
        swap_directories(self._new_directory, self._directory, self._swap_directory)

    def clean_up(self) -> None:
        """Restore whatever an incomplete commit moved, and delete the hidden directories."""
        if self._swap_directory.exists() and not self._directory.exists():
            self._swap_directory.rename(self._directory)
        self._remove_work_directory()
        self._discard_version(self._new_directory)
        self._discard_version(self._swap_directory)
        if self._oldest_directory.exists():
            if self._has_current_model(self._previous_directory):  # The swap did not happen.
                self._discard_version(self._previous_directory)
            if not self._previous_directory.exists():
                self._oldest_directory.rename(self._previous_directory)
            self._discard_version(self._oldest_directory)
        restore_link_target(self._directory)

    def _write_previous_version(self) -> None:
        copy_directory = self._work_directory / "previous"
        copy_directory.mkdir()
        generated_files = self._layout.list_generated_files(self._directory)
        copy_files(self._directory, copy_directory, generated_files)
        self._finalize_version(copy_directory, is_previous=True)
        if self._previous_directory.exists():
            self._previous_directory.rename(self._oldest_directory)
        copy_directory.rename(self._previous_directory)

    def _finalize_version(self, version_directory: Path, *, is_previous: bool) -> None:
        """Sync a staged version, and give it the current one's permissions and link."""
        sync_directory_tree(version_directory)
        private_directory = version_directory / PRIVATE_DIRECTORY
        for path in (*version_directory.rglob("*"), version_directory):
            if template := self._find_permission_template(path.relative_to(version_directory)):
                copy_permissions(template, path)
        if private_directory.exists() and not self._has_private_files():
            restrict_to_owner(private_directory)
        if (self._directory / PRIVATE_DIRECTORY).is_symlink():
            self._rename_conflicting_user_files(private_directory)
            link_staged_files(version_directory, self._directory, is_previous=is_previous)

    def _find_permission_template(self, relative_path: Path) -> Path | None:
        """Return the path's counterpart, or for a new file a generated file in its directory."""
        if relative_path == Path(PRIVATE_DIRECTORY):
            candidates = [relative_path, Path()]
        else:
            generated = map(Path, self._layout.list_generated_files(self._directory))
            siblings = (path for path in generated if path.parent == relative_path.parent)
            candidates = [relative_path, *sorted(siblings, reverse=True)]
        return next(filter(Path.exists, (self._directory / path for path in candidates)), None)

    def _has_private_files(self) -> bool:
        generated_files = self._layout.list_generated_files(self._directory)
        return any(name.startswith(f"{PRIVATE_DIRECTORY}/") for name in generated_files)

    def _rename_conflicting_user_files(self, staged_private_directory: Path) -> None:
        generated_files = self._layout.list_generated_files(self._directory)
        for staged_path in staged_private_directory.glob("*"):
            name = f"{PRIVATE_DIRECTORY}/{staged_path.name}"
            if name not in generated_files and (path := self._directory / name).exists():
                path.rename(find_unused_path(path))

    def _has_current_model(self, directory: Path) -> bool:
        return directory.exists() and all(
            _hash_file(directory / name) == _hash_file(self._directory / name)
            for name in self._layout.model_files
        )

    def _discard_version(self, directory: Path) -> None:
        if not directory.exists():
            return
        for path in list_user_files(directory, self._layout):
            destination = find_unused_path(self._directory / path.relative_to(directory))
            if not destination.parent.exists():
                destination.parent.mkdir(parents=True)
                copy_permissions(path.parent, destination.parent)
            path.rename(destination)
        # Rename first. If a partial deletion removed the manifest, the next run could no longer
        # distinguish the generated files from the user's.
        self._work_directory.mkdir(mode=0o700)
        directory.rename(self._work_directory / "discarded")
        self._remove_work_directory()

    def _remove_work_directory(self) -> None:
        if self._work_directory.is_dir():
            for version_directory in self._work_directory.iterdir():
                remove_linked_files(version_directory, self._directory)
            shutil.rmtree(self._work_directory)

    def _get_hidden_sibling(self, suffix: str) -> Path:
        return self._directory.with_name(f".{self._directory.name}.{suffix}")


def _check_working_directory(directory: Path) -> None:
    if Path.cwd().is_relative_to(directory):
        raise EdgeAdaptError(
            f"Cannot replace {directory} from inside it. Run the command from its parent directory."
        )


def _check_directory(directory: Path, layout: DirectoryLayout) -> None:
    _check_working_directory(directory)
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    if directory.is_symlink() or not (is_empty or layout.matches(directory)):
        raise EdgeAdaptError(
            f"{directory} is in use and is not a {layout.name}, so it will not be replaced. "
            "Move it, or choose another directory."
        )
    check_writable(directory)
    check_writable(directory / PRIVATE_DIRECTORY)


def _hash_file(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
