"""The `server.toml` that `fleet --deploy` writes."""

from edgeadapt.workflows.fleet.server_config import update_server_config
from edgeadapt_runtime import Regions
from edgeadapt_runtime.server.config import load_config
from edgeadapt_runtime.workspace import Workspace


def test_update_server_config_appends_new_cameras_and_keeps_edits(tmp_path):
    root = tmp_path / "site"
    deploy = tmp_path / "deploy"
    new_name = '~north "gate"] \\ é\x7f'
    for directory in (deploy / "gate", deploy / new_name, root / new_name):
        directory.mkdir(parents=True)
    regions = Regions(64, 64, {"A1": (0, 0, 32, 32)})
    with Workspace(root / new_name).edit_state() as state:
        state.regions = regions.to_json()
    path = deploy / "server.toml"

    update_server_config(deploy, root, ["gate", "failed"])
    edited_text = path.read_text().replace("# source", "source") + "fps = 7 # edited"
    path.write_text(edited_text, "utf-16")
    for _ in range(2):
        update_server_config(deploy, root, ["gate", new_name])

    assert path.read_text("utf-8").startswith(edited_text)
    cameras = load_config(path).cameras
    assert {
        name: (camera.bundle, camera.fps, camera.regions) for name, camera in cameras.items()
    } == {
        "gate": (deploy / "gate", 7, None),
        new_name: (deploy / new_name, 1, regions),
    }
