"""Pretrained weights, from a mock Hugging Face hub on localhost."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants

from edgeadapt import EdgeAdaptError
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.models.loading.hub import DownloadError
from runtime_fixtures import CLASSES
from support.models import load_model
from support.transformers_files import create_vit, write_transformers_directory

MODEL_NAME = "test_resnet.r160_in1k"


class HubHandler(BaseHTTPRequestHandler):
    """Answers with `server.status`, or drops the connection if that is None.

    The content is `server.content`, or the requested file if `server.directory` is set.
    """

    def do_HEAD(self):
        self.server.request_count += 1
        self.content = self.server.content
        status = self.server.status
        error_code = "RepoNotFound"
        if self.server.directory:
            path = self.server.directory / self.path.rpartition("/")[2]
            self.content = path.read_bytes() if path.is_file() else b""
            status = status if path.is_file() else 404
            error_code = "EntryNotFound"
        if status is not None:
            self.send_response(status)
            if status == 404:
                self.send_header("X-Error-Code", error_code)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.status = 200
        server.directory = None
        server.request_count = 0
        server.content = safetensors.torch.save(timm.create_model(MODEL_NAME).state_dict())
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_cached_weights_load_without_request(hub):
    expected = safetensors.torch.load(hub.content)
    for is_cached in (False, True):
        hub.request_count = 0
        model = Architecture("timm", MODEL_NAME).build(pretrained=True)
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
        assert (hub.request_count == 0) == is_cached


@pytest.mark.parametrize("status", [None, 503])
def test_unreachable_hub_is_not_retried(status, hub):
    hub.status = status
    with pytest.raises(DownloadError):
        Architecture("timm", MODEL_NAME).build(pretrained=True)
    assert hub.request_count == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_resnet.r160_in1", f"Did you mean '{MODEL_NAME}'"),
        ("test_resnt", "Did you mean 'test_resnet'"),
        ("resnet200.untrained", "no pretrained weights"),
    ],
)
def test_invalid_name_is_not_reported_as_download_error(name, message, hub):
    with pytest.raises(EdgeAdaptError, match=message) as raised:
        Architecture("timm", name).build(pretrained=True)
    assert not isinstance(raised.value, DownloadError)
    assert hub.request_count == 0


@pytest.mark.parametrize("has_processor", [True, False])
def test_repository_downloads_once(has_processor, hub, tmp_path):
    hub.directory = write_transformers_directory(tmp_path / "repository", create_vit())
    if not has_processor:
        (hub.directory / "preprocessor_config.json").unlink()
    expected = load_model(hub.directory).inputs
    for is_cached in (False, True):
        hub.request_count = 0
        source = load_model("owner/classifier")
        assert (source.labels, source.inputs) == (CLASSES, expected)
        assert (hub.request_count == 0) == is_cached


@pytest.mark.parametrize(
    ("status", "message"), [(404, "neither an existing path nor"), (503, "cannot be downloaded")]
)
def test_unavailable_repository_error_names_cause(status, message, hub):
    hub.status = status
    with pytest.raises(EdgeAdaptError, match=message):
        load_model("owner/classifier")


def test_missing_path_in_existing_directory_sends_no_request(hub, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EdgeAdaptError, match="neither an existing path"):
        load_model("models/absent")
    assert hub.request_count == 0
