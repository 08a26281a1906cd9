"""Certificate verification, against HTTPS, RTSPS and RTMPS servers on localhost."""

import functools
import hashlib
import http.server
import shutil
import ssl
import threading

import av
import pytest
from click.testing import CliRunner

from edgeadapt_runtime import EdgeAdaptError, StreamError
from edgeadapt_runtime.cli import main
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE
from video_fixtures import (
    GREEN_FRAME,
    MEDIAMTX,
    PASSWORD,
    RtspCamera,
    create_certificate,
    find_free_port,
    write_video,
)

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on the PATH")


@pytest.fixture(scope="module", params=["IP:127.0.0.1", "DNS:camera.invalid"])
def certificate(request, tmp_path_factory):
    """The servers' certificate, which names either their address or another host."""
    return create_certificate(tmp_path_factory.mktemp("tls"), "camera", request.param)


@pytest.fixture(scope="module")
def urls(certificate):
    """The URL of a green video, by protocol."""
    directory = certificate.parent
    key_path = str(certificate.with_suffix(".key"))
    write_video(directory / "clip.mp4", [GREEN_FRAME] * 3, movflags="faststart")
    write_video(directory / "clip.m3u8", [GREEN_FRAME] * 25, hls_time="1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.handle_error = lambda *_: None  # FFmpeg disconnects without reading everything.
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        base_url = f"https://viewer:{PASSWORD}@127.0.0.1:{server.server_port}"
        urls = {"https": f"{base_url}/clip.mp4", "hls": f"{base_url}/clip.m3u8"}
        if not MEDIAMTX:
            yield urls
        else:
            options = {"rtmp": True, "rtspEncryption": "optional", "rtmpEncryption": "strict"}
            for protocol in ("rtsp", "rtmp"):
                options[f"{protocol}sAddress"] = f"127.0.0.1:{find_free_port()}"
                options[f"{protocol}ServerCert"] = str(certificate)
                options[f"{protocol}ServerKey"] = key_path
            urls["rtsps"] = f"rtsps://viewer:{PASSWORD}@{options['rtspsAddress']}/yard"
            urls["rtmps"] = f"rtmps://{options['rtmpsAddress']}/yard?user=viewer&pass={PASSWORD}"
            with RtspCamera(directory, GREEN_FRAME, **options):
                yield urls
        server.shutdown()


@pytest.fixture(params=["https", "hls", "rtsps", "rtmps"])
def url(request, urls):
    if request.param not in urls:
        pytest.skip("needs mediamtx on the PATH (see docs/streams.md)")
    return urls[request.param]


def test_stream_accepts_certificate_in_ca_file(classifier, certificate, url):
    with classifier.stream(url, ca_file=certificate) as stream:
        assert next(stream).label == CLASSES[1]


def test_stream_rejects_untrusted_certificate_and_names_it(classifier, certificate, url, tmp_path):
    fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.read_text())).hexdigest()
    for ca_file in (None, create_certificate(tmp_path, "other", "IP:127.0.0.1")):
        with pytest.raises(StreamError, match=f"certificate.*{fingerprint}.*ca_file") as caught:
            classifier.stream(url, ca_file=ca_file)
        assert PASSWORD not in str(caught.value)
        assert caught.value.__context__ is None


@pytest.mark.parametrize("protocol", ["https", "hls"])
def test_stream_verifies_host_with_system_store(
    protocol, classifier, certificate, urls, monkeypatch, request
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    if "IP:" in request.node.callspec.params["certificate"]:
        assert len(list(classifier.stream(urls[protocol]))) == {"https": 3, "hls": 25}[protocol]
    else:
        with pytest.raises(StreamError, match=r"certificate.*mismatch"):
            classifier.stream(urls[protocol])


def test_predict_takes_ca_file(certificate, urls):
    arguments = [
        "predict",
        FORMAT_1_BUNDLE,
        urls["https"],
        "--backend=cpu",
        "--ca-file",
        certificate,
    ]
    assert CliRunner().invoke(main, list(map(str, arguments))).stdout.count(CLASSES[1]) == 3


def test_stream_rejects_invalid_ca_file(classifier, tmp_path, unused_address):
    with pytest.raises(EdgeAdaptError, match="ca_file must be a PEM"):
        classifier.stream(f"https://{unused_address}", ca_file=tmp_path / "absent.pem")


def test_stream_does_not_retry_protocol_that_pyav_lacks(classifier, unused_address):
    if "--enable-libsrt" in av._core.library_meta["libavformat"]["configuration"]:
        pytest.skip("this PyAV has SRT")
    with pytest.raises(StreamError, match="lacks the srt protocol"):
        next(classifier.stream(f"srt://{unused_address}", wait_for_source=True))
