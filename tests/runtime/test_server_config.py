"""The configuration file of `serve`, and its systemd unit."""

import json
import re
import shutil
import socket
import subprocess
import sys
import timeit

import pytest
from click.testing import CliRunner

from edgeadapt_runtime import EdgeAdaptError
from edgeadapt_runtime.cli import main
from edgeadapt_runtime.server.config import load_config
from edgeadapt_runtime.server.service import Service
from runtime_fixtures import REPOSITORY_ROOT, run_python
from server_fixtures import BUNDLE, INFERENCE_TABLE
from video_fixtures import create_certificate

CAMERA_TABLE = f"[cameras.gate]\nbundle = {json.dumps(str(BUNDLE))}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fsp = 5", "cameras.gate.fsp is not a known key. Did you mean fps?"),
        ('fps = "5"', "cameras.gate.fps must be a number"),
        ("", r"--port \d+ of 127.0.0.1: Address already in use"),
        ("fps = nan", "cameras.gate.fps must be a number"),
        ("event_frames = true", "cameras.gate.event_frames must be an integer"),
        ('regions = "absent.json"', "cameras.gate.regions is invalid: There is no regions file"),
        ('source = "user:s3cret@camera/live"', "cameras.gate.source must be a URL"),
        ('source = "rstp://user:s3cret@127.0.0.1/live"', "cameras.gate.source is invalid"),
        ('threshold = {"red lamp" = 90}', 'cameras.gate.threshold."red lamp" must be a number'),
        ("threshold = {pink = 0.9}", "cameras.gate.threshold is invalid: .*'pink'"),
        ('[cameras."a b"]', 'cameras."a b".bundle is required'),
        ('[cameras.b]\nbundle = "absent"', "cameras.b.bundle is invalid: There is no bundle"),
        ('[http]\nhost = "0.0.0.0"', "http.token is required"),
        ('[http]\ntoken = ["s3cret"]', "http.token must be a non-empty string"),
        ('[mqtt]\nurl = "user:s3cret@127.0.0.1"', r"mqtt.url must .* \[USER:PASSWORD@\]HOST"),
        ('source = "rtsp://user:s3cret#1@127.0.0.1/live"', "source has an unescaped.*%23"),
        ('source = "rtsp://user:s3cret/1@127.0.0.1/live"', "source has an unescaped.*%2F"),
        ("[cameras.front door]", "not valid TOML.*name with a space"),
        ('[mqtt]\nurl = "mqtt://user:s3cret/x@127.0.0.1"', "mqtt.url must have the form"),
        ('[mqtt]\nurl = "mqtt://127.0.0.1"\ntopic_prefix = "a/#"', "mqtt.topic_prefix must"),
        ("[[webhook]]", "webhook must be a table"),
        ("[camera.b]", "camera is not a known key. Did you mean cameras?"),
        ("source = rtsp://user:s3cret@127.0.0.1", r"not valid TOML.*line 7"),
    ],
)
def test_serve_reports_mistake_by_key(text, expected, tmp_path):
    path = tmp_path / "server.toml"
    path.write_text(INFERENCE_TABLE + CAMERA_TABLE + text + "\n")
    # The port is in use, so that the command exits even if it accepts the file.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = CliRunner().invoke(
            main, ["serve", str(path), f"--port={listener.getsockname()[1]}"]
        )
    assert result.exit_code == 1
    assert re.search(expected, result.output)
    assert "s3cret" not in result.output


@pytest.mark.parametrize(("table", "scheme"), [("mqtt", "mqtt"), ("webhook", "http")])
def test_load_config_rejects_ca_file_without_tls(table, scheme, tmp_path):
    certificate = create_certificate(tmp_path, "ca", "IP:127.0.0.1")
    path = tmp_path / "server.toml"
    keys = f"url = '{scheme}://127.0.0.1'\nca_file = '{certificate}'"
    path.write_text(f"{CAMERA_TABLE}[{table}]\n{keys}")
    with pytest.raises(EdgeAdaptError, match=f"{table}.url must have the scheme {scheme}s"):
        load_config(path)


@pytest.mark.parametrize(
    "source",
    ["rtsp://user:p@ss@127.0.0.1:554/a", "http://127.0.0.1:81/a?user=a@b", "rtsp://[::1]/@"],
)
def test_load_config_accepts_url_with_at_sign(source, tmp_path):
    path = tmp_path / "server.toml"
    path.write_text(f"{CAMERA_TABLE}source = '{source}'")
    assert load_config(path).cameras["gate"].source == source


@pytest.mark.parametrize(
    ("camera_keys", "inference_keys", "expected"),
    [
        ("source = 'day.mp4'\nfps = 10", "", 1),
        ("source = 'day.mp4'\nfps = 100", "", None),
        ("source = 'day.mp4'", "threads = 2", 2),
        ("", "", None),
    ],
)
def test_model_uses_one_thread_only_if_its_image_rate_allows(
    camera_keys, inference_keys, expected, tmp_path, monkeypatch
):
    monkeypatch.delenv("EDGEADAPT_THREADS", raising=False)
    monkeypatch.setattr(timeit, "repeat", lambda function, **_: function() and [0.01])
    (tmp_path / "day.mp4").touch()
    path = tmp_path / "server.toml"
    path.write_text(f"{CAMERA_TABLE}{camera_keys}\n[inference]\nbackend = 'cpu'\n{inference_keys}")
    (model,) = Service(load_config(path)).models.values()
    assert model.thread_count == expected


def test_serve_names_missing_extra():
    code = "import sys; sys.modules['flask'] = None; from edgeadapt_runtime.cli import main; main()"
    result = run_python(code, "serve", BUNDLE)
    assert result.returncode == 1
    assert "[server] extra" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_resolves_paths_relative_to_file(encoding, tmp_path):
    (tmp_path / "day.mp4").touch()
    path = tmp_path / "server.toml"
    text = '[cameras."é"]\r\nbundle = "deploy/é"\r\nsource = "day.mp4"\r\n'
    path.write_bytes(text.encode(encoding))
    camera = load_config(path).cameras["é"]
    assert (camera.bundle, camera.source) == (tmp_path / "deploy/é", str(tmp_path / "day.mp4"))


def test_documented_configurations_are_valid(tmp_path):
    page = (REPOSITORY_ROOT / "docs" / "server.md").read_text("utf-8")
    examples = re.findall(r"```toml\n(.*?)```", page, re.S)
    assert examples
    for example in examples:
        (tmp_path / "server.toml").write_text(example)
        assert load_config(tmp_path / "server.toml").cameras


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_unit_is_valid(tmp_path):
    unit = (REPOSITORY_ROOT / "runtime" / "edgeadapt.service").read_text()
    path = tmp_path / "edgeadapt.service"
    # `verify` requires the executable to exist.
    path.write_text(unit.replace("/opt/edgeadapt/bin/edgeadapt-runtime", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert path.name not in result.stderr  # An unknown key is only a warning.
