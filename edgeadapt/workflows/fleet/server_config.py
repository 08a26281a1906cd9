"""Write the configuration with which `serve` runs a fleet's deploy directory."""

import json
from collections.abc import Iterable
from pathlib import Path

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.server.config import detect_encoding, read_toml_file
from edgeadapt_runtime.server.toml_schema import format_key, format_string
from edgeadapt_runtime.utils.atomic_files import write_file_atomically
from edgeadapt_runtime.workspace import Workspace

SERVER_CONFIG_FILE = "server.toml"
_HEADER = """\
# Run with: edgeadapt-runtime serve server.toml
# `edgeadapt fleet` appends the cameras that this file lacks, and keeps your edits.
# A camera without a source classifies the images that are posted to it.

[http]
port = 8080

# [mqtt]
# url = "mqtt://127.0.0.1:1883"
"""


def read_configured_cameras(deploy_directory: Path) -> set[str]:
    """Return the cameras that `server.toml` has, or raise `EdgeAdaptError` if it is malformed."""
    path = deploy_directory / SERVER_CONFIG_FILE
    cameras = read_toml_file(path).get("cameras", {}) if path.exists() else {}
    if not isinstance(cameras, dict):
        raise EdgeAdaptError(f"{path}: cameras must consist of [cameras.NAME] tables.")
    return set(cameras)


def update_server_config(deploy_directory: Path, root: Path, camera_names: Iterable[str]) -> None:
    """Append a table to `server.toml` for each deployed camera that it lacks.

    Args:
        deploy_directory: The directory that has each camera's bundle.
        root: The directory that has each camera's workspace.
        camera_names: The fleet's cameras. One that has no bundle is omitted.
    """
    configured_names = read_configured_cameras(deploy_directory)
    tables = [
        _create_camera_table(name, Workspace(root / name), deploy_directory)
        for name in camera_names
        if name not in configured_names
        and (deploy_directory / name).is_dir()
        # TOML cannot contain a name that is not valid Unicode.
        and name == name.encode(errors="replace").decode()
    ]
    if tables:
        path = deploy_directory / SERVER_CONFIG_FILE
        content = path.read_bytes() if path.exists() else _HEADER.encode()
        text = content.decode(detect_encoding(content))
        write_file_atomically(path, "\n".join([text, *tables]).encode())


def _create_camera_table(name: str, workspace: Workspace, deploy_directory: Path) -> str:
    lines = [
        f"[{format_key('cameras', name)}]",
        '# source = "rtsp://USER:PASSWORD@HOST/PATH"',
        f"bundle = {format_string(name)}",
    ]
    # A model that was fitted on crops is wrong on whole frames.
    if regions := workspace.read_state().regions:
        file_name = f"{name}.regions.json"
        if not (deploy_directory / file_name).exists():
            write_file_atomically(deploy_directory / file_name, json.dumps(regions).encode())
        lines.append(f"regions = {format_string(file_name)}")
    return "\n".join(lines) + "\n"
