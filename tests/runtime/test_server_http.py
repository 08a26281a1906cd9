"""The routes of `serve`, their limits, batching, bundle reloading and saved frames."""

import base64
import io
import json
import os
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from edgeadapt_runtime import Classifier, EdgeAdaptError, Regions
from edgeadapt_runtime.cli import main
from edgeadapt_runtime.server.config import InferenceConfig
from edgeadapt_runtime.server.lifecycle import run_server
from edgeadapt_runtime.server.shared_model import SharedModel
from edgeadapt_runtime.workspace import Workspace
from runtime_fixtures import BUNDLES_DIRECTORY, CLASSES, encode_image, generate_images
from server_fixtures import BUNDLE, IMAGES, HttpClient, ServerProcess, wait_until, write_config

MARKUP_NAME = '<b>a/b</b> "é"\\\n#+'
REGIONS = Regions(64, 32, {"left": (0, 0, 32, 32), "<i>right": (32, 0, 32, 32)})
TWO_LAMPS = np.hstack([generate_images(0, 1)[0], generate_images(2, 1)[0]])
BEARER_HEADER = {"Authorization": "Bearer s3cret"}


def encode_array(pixels):
    return encode_image(Image.fromarray(pixels))


def write_regions(directory):
    path = directory / "regions.json"
    path.write_text(json.dumps(REGIONS.to_json()))
    return path


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    cameras = {
        "gate": {},
        "unused": {},
        MARKUP_NAME: {"regions": write_regions(directory), "event_frames": 1},
    }
    with run_server(write_config(directory, cameras, "[http]\nmax_request_mb = 0.1"), 0) as info:
        yield HttpClient(info.url)


def test_predict_route_matches_predict_command(client, tmp_path):
    path = tmp_path / "frame.png"
    path.write_bytes(encode_array(TWO_LAMPS))
    arguments = ["predict", str(BUNDLE), str(path), "--json", "--backend=cpu", "--precision=fp32"]
    output = CliRunner().invoke(main, arguments).stdout
    output += CliRunner().invoke(main, [*arguments, f"--regions={write_regions(tmp_path)}"]).stdout
    actual = [client.post_image("gate", path.read_bytes())]
    actual += client.post_image(MARKUP_NAME, path.read_bytes())
    for record, line in zip(actual, output.splitlines(), strict=True):
        expected = json.loads(line)
        expected |= {"input": record["input"], "score": pytest.approx(expected["score"], abs=1e-5)}
        assert {key: record[key] for key in expected if key != "scores"} == {
            key: value for key, value in expected.items() if key != "scores"
        }
    assert client.get_camera(MARKUP_NAME)["result"] == actual[1:]


def test_predict_route_accepts_multipart_form(client):
    header = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
    body = header + IMAGES[1] + b"\r\n--x--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    response = client.send_request("/cameras/gate/predict", body, headers)
    assert response.parse_json()["label"] == CLASSES[1]


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected_status"),
    [
        ("/health", None, {}, 200),
        ("/cameras/absent", None, {}, 404),
        ("/frame.jpg?camera=unused", None, {}, 404),
        ("/predict", IMAGES[0], {}, 404),
        ("/cameras/gate/predict", b"", {}, 400),
        ("/cameras/gate/predict", b"not an image", {}, 400),
        ("/cameras/gate/predict", b"", {"Content-Length": "100001"}, 413),
        ("/cameras/gate/predict", IMAGES[0], {"Origin": "http://page.example"}, 403),
        ("/cameras", None, {"Host": "page.example:8080"}, 403),
        ("/cameras", None, {"Host": "[::1]:8080"}, 200),
    ],
    ids=lambda value: "image" if value is IMAGES[0] else None,
)
def test_request_gets_status(client, path, body, headers, expected_status):
    assert client.send_request(path, body, headers).status == expected_status


def test_concurrent_requests_get_their_own_results(client):
    images = [image for index in range(3) for image in generate_images(index, 70)]
    with ThreadPoolExecutor(32) as pool:
        records = list(
            pool.map(lambda image: client.post_image("gate", encode_array(image)), images)
        )
    classifier = Classifier(BUNDLE, color="rgb", backend="cpu", precision="fp32")
    expected = [classifier.predict(image).scores for image in images]
    actual = [list(record["scores"].values()) for record in records]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert client.get_metric("drift_score", camera="gate") > 0


def test_shared_model_batches_frames_that_arrive_during_inference(monkeypatch):
    model = SharedModel(BUNDLE, InferenceConfig("cpu", "fp32", 1))
    predict_preprocessed = model.classifier.predict_preprocessed
    batch_sizes = []

    def predict_slowly(images):
        batch_sizes.append(len(images))
        time.sleep(0.5)
        return predict_preprocessed(images)

    monkeypatch.setattr(model.classifier, "predict_preprocessed", predict_slowly)
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda image: model.predict(image, None, None), IMAGES * 4))
    assert [result[None].label for result in results] == CLASSES * 4
    assert sum(batch_sizes) == 12 > len(batch_sizes)


def test_status_page_shows_names_as_text(client):
    client.post_image(MARKUP_NAME, encode_array(TWO_LAMPS))
    page = client.send_request("/").body.decode()
    assert all(text in page for text in ("&lt;b&gt;a/b", "&lt;i&gt;right", "blue lamp", "waiting"))
    assert "<b>" not in page and "<i>" not in page
    preview = client.send_request(f"/frame.jpg?camera={quote(MARKUP_NAME)}").body
    difference = np.int16(Image.open(io.BytesIO(preview))) - TWO_LAMPS
    assert np.abs(difference).mean() < 20


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_metrics_pass_promtool(client):
    client.post_image(MARKUP_NAME, encode_array(TWO_LAMPS))
    assert client.get_metric("label", camera=MARKUP_NAME, region="left", label="red lamp") == 1
    assert client.get_metric("frames_total", camera="unused") == 0
    text = client.send_request("/metrics").body
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_token_and_rate_limit_refuse_requests(tmp_path):
    table = '[http]\ntoken = "s3cret"\nmax_requests_per_second = 1'
    basic_header = {"Authorization": f"Basic {base64.b64encode(b'any:s3cret').decode()}"}
    with run_server(write_config(tmp_path, {"gate": {}}, table), 0) as info:
        client = HttpClient(info.url)
        for path in ("/", "/cameras", "/metrics", "/health", "/frame.jpg?camera=gate"):
            assert client.send_request(path).status == 401
        assert client.send_request("/", headers={"Authorization": "Bearer é"}).status == 401
        assert client.send_request("/", headers=basic_header).status == 200
        statuses = [
            client.send_request("/predict", IMAGES[0], BEARER_HEADER).status for _ in range(9)
        ]
        assert (statuses[0], set(statuses)) == (200, {200, 429})
        assert client.send_request("/health", headers=BEARER_HEADER).status == 200


def test_serve_bundle_is_plain_inference_server():
    with ServerProcess(BUNDLE) as server:
        assert server.send_request("/predict", IMAGES[2]).parse_json()["label"] == CLASSES[2]
        assert server.terminate() == 0


def test_new_bundle_is_loaded_without_failed_request(tmp_path):
    new_bundle = BUNDLES_DIRECTORY.parent / "release-0.3.0" / "bundles" / "onnx-source"
    old_bundle = shutil.copytree(BUNDLE, tmp_path / "deploy")
    old_score, new_score = (
        Classifier(bundle, backend="cpu", precision="fp32").predict(IMAGES[0]).score
        for bundle in (old_bundle, new_bundle)
    )
    assert old_score != new_score
    with run_server(write_config(tmp_path, {"gate": {"bundle": "deploy"}}), 0) as info:
        client = HttpClient(info.url)
        os.truncate(old_bundle / "model.onnx", 100)
        shutil.copy(new_bundle / "manifest.json", old_bundle)
        wait_until(lambda: client.get_camera("gate")["bundle_error"])
        assert client.post_image("gate", IMAGES[0])["score"] == old_score

        shutil.copy(new_bundle / "model.onnx", old_bundle)
        wait_until(lambda: client.post_image("gate", IMAGES[0])["score"] == new_score)
        wait_until(lambda: client.get_camera("gate")["bundle_error"] is None)
        assert client.get_metric("bundle_reloads_total", camera="gate") == 1


def test_uncertain_crops_are_saved_once_within_quota(tmp_path):
    keys = {"workspace": "site", "save_below": 1, "save_interval": 0, "save_quota_mb": 0.006}
    cameras = {"../gate": keys | {"regions": write_regions(tmp_path)}}
    workspace = Workspace(tmp_path / "site")
    with run_server(write_config(tmp_path, cameras), 0) as info:
        client = HttpClient(info.url)

        def post_and_get_metric(pixels, name):
            client.post_image("../gate", encode_array(pixels))
            return client.get_metric(name, camera="../gate")

        wait_until(lambda: post_and_get_metric(TWO_LAMPS, "saved_images_total") == 2)
        for _ in range(5):
            assert post_and_get_metric(TWO_LAMPS, "saved_images_total") == 2
        state = workspace.read_state()
        paths = workspace.list_images("to-label")
        assert {Image.open(path).size for path in paths} == {(32, 32)}
        for path in paths:
            expected_label = CLASSES[np.asarray(Image.open(path)).mean((0, 1)).argmax()]
            assert state.predictions[path.name].label == expected_label
        assert (sorted(state.class_names), state.regions) == (sorted(CLASSES), REGIONS.to_json())
        assert shlex.split(workspace.format_fit_command())[-2:] == ["--model", str(BUNDLE)]

        frames = (np.hstack(generate_images(1, 2, seed)) for seed in range(10_000))
        wait_until(lambda: post_and_get_metric(next(frames), "saving_blocked"))
        assert sum(path.stat().st_size for path in workspace.list_images("to-label")) <= 6000
        (workspace.root / "to-label").rename(workspace.root / "skipped")
        wait_until(lambda: not post_and_get_metric(next(frames), "saving_blocked"))

    with (
        pytest.raises(EdgeAdaptError, match=r"workspace is invalid: .* contains crops"),
        run_server(write_config(tmp_path, {"gate": keys}), 0),
    ):
        pass
