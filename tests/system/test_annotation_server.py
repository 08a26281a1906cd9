"""The HTTP API of `edgeadapt label`."""

import contextlib
import re

import psutil

from runtime_fixtures import CLASSES, generate_images, read_directory_contents
from support.annotation import AnnotationServer, create_move
from support.browser import read_labels
from support.datasets import generate_labeled_images, write_images


def get_image_ids(server):
    return {item["name"]: item["id"] for item in server.send_request("state")["items"]}


def test_server_listens_on_loopback_and_requires_token(server, workspace):
    (listener,) = psutil.Process(server.process.pid).net_connections()
    assert listener.laddr.ip == "127.0.0.1"
    image_id = get_image_ids(server)["0.png"]
    invalid_url = server.url[:-3]
    for path in ("", "state", "frame", "regions", "summary", f"image/small/{image_id}"):
        assert server.send_request(path, url=invalid_url) == 403
        assert not isinstance(server.send_request(path), int)
    script_path = re.search(r'src="/(.*?)"', server.send_request("").decode())[1]
    assert b"import" in server.send_request(script_path)
    assert server.send_request("static/invalid/main.js", url=invalid_url) == 403
    body = {"id": "1", "changes": [create_move(image_id, None, CLASSES[0])]}
    assert server.send_request("changes", body, invalid_url) == 403
    assert not (workspace / "shots").exists()


def test_server_neither_reads_nor_writes_outside_workspace(server, workspace, tmp_path):
    external_directory = write_images(tmp_path / "external", generate_images(0, 1))
    (workspace / "to-label" / "link.png").symlink_to(external_directory / "0000.png")
    (workspace / "shots").mkdir()
    (workspace / "shots" / "linked").symlink_to(external_directory)
    directories = (external_directory, workspace / "to-label")
    expected_contents = list(map(read_directory_contents, directories))
    image_ids = get_image_ids(server)
    for image_id in (image_ids["link.png"], image_ids["0000.png"], 999):
        assert server.send_request(f"image/small/{image_id}") == 404
        assert server.label_images([image_id], "a")["errors"]
    invalid_names = ("../x", "a/b", "..", "", ".hidden", "a\\b", "a\0", "__MACOSX", "x" * 300)
    for name in (*invalid_names, "linked"):
        assert server.label_images([image_ids["0.png"]], name)["errors"]
        assert server.send_changes({"type": "rename-class", "name": "a", "newName": name})["errors"]
    move = create_move(image_ids["0.png"], None, "a")
    for change in (move | {"after": {"status": "count", "label": None}}, {"type": "move"}, None):
        assert server.send_changes(change)["errors"]
    assert list(map(read_directory_contents, directories)) == expected_contents


def test_move_keeps_existing_file_and_class_spelling(server, workspace):
    image_id = get_image_ids(server)["0.png"]
    (workspace / "shots" / "Red_Lamp").mkdir(parents=True)
    (workspace / "shots" / "Red_Lamp" / "0.png").write_bytes(b"existing")
    image_bytes = (workspace / "to-label" / "0.png").read_bytes()
    (item,) = server.send_changes(create_move(image_id, None, "red lamp"))["items"]
    assert (item["id"], item["label"]) == (image_id, "Red_Lamp")
    contents = read_directory_contents(workspace / "shots")
    assert sorted(contents.values()) == sorted([b"existing", image_bytes])


def test_change_applies_once_and_only_to_image_that_was_listed(server, workspace):
    image_ids = get_image_ids(server)
    move = create_move(image_ids["0.png"], None, CLASSES[0])
    server.send_changes(move, batch_id="repeated")
    server.send_changes(create_move(image_ids["0.png"], CLASSES[0], None))
    assert server.send_changes(move, batch_id="repeated")["errors"] == []
    (workspace / "to-label" / "1.png").write_bytes(b"another image")
    assert server.label_images([image_ids["1.png"]], CLASSES[0])["errors"]
    assert read_labels(workspace) == {}


def test_rename_moves_both_splits_and_removal_keeps_images(server, workspace):
    image_ids = get_image_ids(server)
    server.label_images([image_ids["0.png"], image_ids["v0.png"]], CLASSES[0])
    assert server.send_changes({"type": "remove-class", "name": CLASSES[0]})["errors"]
    response = server.send_changes({"type": "rename-class", "name": CLASSES[0], "newName": "on"})
    assert response["classes"] == ["on", *CLASSES[1:]]
    assert {path.name for path in workspace.glob("*/on/*")} == {"0.png", "v0.png"}
    assert get_image_ids(server) == image_ids


def test_group_clusters_manually_added_images_by_appearance(tmp_path):
    write_images(tmp_path / "to-label", generate_labeled_images(6)[0])
    with contextlib.closing(AnnotationServer(tmp_path)) as server:
        server.send_request("group", {})
        items = server.send_request("state")["items"]
    groups_by_class = [{item["group"] for item in items[start : start + 6]} for start in (0, 6, 12)]
    assert sum(map(len, groups_by_class)) == len(set().union(*groups_by_class)) < 6
