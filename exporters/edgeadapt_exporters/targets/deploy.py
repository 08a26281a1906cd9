"""The serving-only copy of a bundle, which contains none of the user's images or paths."""

import hashlib
import json
from pathlib import Path
from typing import Any

from edgeadapt_exporters.bundle.layout import (
    CLIENT_FILES,
    CLIENT_FILES_KEY,
    SERVING_FILES,
    WEIGHTS_FILE,
    list_intact_client_files,
)
from edgeadapt_exporters.bundle.transaction import replace_bundle_atomically
from edgeadapt_exporters.targets.client_files import create_client_files, encode_json
from edgeadapt_exporters.utils.filesystem import copy_files, get_previous_path
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.bundle.schema import MANIFEST_FILE
from edgeadapt_runtime.errors import EdgeAdaptError, format_option


def check_deploy_target(deploy_directory: Path, bundle_directory: Path) -> None:
    """Raise `EdgeAdaptError` if `deploy_directory` overlaps the bundle or is a full bundle.

    The same applies to its `NAME.previous`, which the deployment would replace.
    """
    source = bundle_directory.resolve()
    destination = deploy_directory.resolve()
    # The root directory has no name, and overlaps every bundle.
    previous_paths = [get_previous_path(destination)] if destination.name else []
    for path in (destination, *previous_paths):
        overlaps = path.is_relative_to(source) or source.is_relative_to(path)
        if overlaps or (path / WEIGHTS_FILE).exists():
            raise EdgeAdaptError(
                f"{format_option('deploy', str(deploy_directory))} would replace {path}, which is "
                "a full bundle or overlaps the bundle being exported. Choose another directory."
            )


def write_deployment_copy(
    bundle_directory: Path, deploy_directory: Path, *, skip_unchanged: bool
) -> None:
    """Copy a bundle's models, engines and manifest atomically, and add the client files.

    Args:
        bundle_directory: The bundle to copy.
        deploy_directory: The destination. A copy that it holds is kept as `NAME.previous`.
        skip_unchanged: Do nothing if the destination already is a complete copy of the bundle.

    Raises:
        EdgeAdaptError: The destination has content that cannot be replaced.
    """
    check_deploy_target(deploy_directory, bundle_directory)
    manifest = _read_manifest(bundle_directory)
    if skip_unchanged and _is_current_copy(deploy_directory, manifest):
        return
    client_files = create_client_files(read_variants(bundle_directory)["fp32"])
    manifest[CLIENT_FILES_KEY] = {
        name: hashlib.sha256(content).hexdigest() for name, content in client_files.items()
    }
    with replace_bundle_atomically(deploy_directory, keep_previous=True) as staging_directory:
        copy_files(bundle_directory, staging_directory, SERVING_FILES)
        for name, content in {**client_files, MANIFEST_FILE: encode_json(manifest)}.items():
            (staging_directory / name).write_bytes(content)


def _is_current_copy(deploy_directory: Path, manifest: dict[str, Any]) -> bool:
    return (
        list_intact_client_files(deploy_directory) == set(CLIENT_FILES)
        and _read_manifest(deploy_directory).get("variants") == manifest["variants"]
    )


def _read_manifest(directory: Path) -> dict[str, Any]:
    return json.loads((directory / MANIFEST_FILE).read_bytes())
