"""A `serve` process, a Mosquitto broker, a subscriber and a webhook, all on loopback."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from runtime_fixtures import BUNDLES_DIRECTORY, encode_image, generate_images
from video_fixtures import find_free_port

BUNDLE = BUNDLES_DIRECTORY / "format-3"
# One PNG for each of CLASSES.
IMAGES = [encode_image(Image.fromarray(generate_images(index, 1)[0])) for index in range(3)]
INFERENCE_TABLE = '[inference]\nbackend = "cpu"\nprecision = "fp32"\nthreads = 1\n'
BROKER_PASSWORD = "br0ker/s3cret"
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="needs mosquitto")
SERVE_COMMAND = [sys.executable, "-c", "from edgeadapt_runtime.cli import main; main()", "serve"]


def wait_until(condition, timeout=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was false for {timeout} s."
        time.sleep(0.05)
    return value


def write_config(directory, cameras, tables=""):
    """Write `server.toml`. `cameras` maps each name to its keys, and the bundle has a default."""
    lines = [INFERENCE_TABLE, tables]
    for name, keys in cameras.items():
        lines.append(f"[cameras.{json.dumps(name)}]")
        for key, value in ({"bundle": BUNDLE} | keys).items():
            lines.append(f"{key} = {json.dumps(value, default=os.fspath)}")
    path = directory / "server.toml"
    path.write_text("\n".join(lines), "utf-8")
    return path


def list_unique_events(events):
    """Remove redeliveries, which have the id of an earlier event."""
    return list({event["id"]: event for event in list(events)}.values())


class Response(NamedTuple):
    status: int
    body: bytes

    def parse_json(self):
        return json.loads(self.body)


class HttpClient:
    def __init__(self, url, headers=None):
        self.url = url
        self._headers = headers or {}

    def send_request(self, path, body=None, headers=None):
        """Send a POST if there is a `body`, and otherwise a GET."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        with contextlib.closing(connection):
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, self._headers | (headers or {}))
            response = connection.getresponse()
            return Response(response.status, response.read())

    def post_image(self, camera, image):
        response = self.send_request(f"/cameras/{quote(camera, safe='')}/predict", image)
        assert response.status == 200, response.body
        return response.parse_json()

    def get_camera(self, camera):
        return self.send_request(f"/cameras/{quote(camera, safe='')}").parse_json()

    def get_metric(self, name, **labels):
        """Return the value of `edgeadapt_NAME` that has exactly `labels`, or None."""
        families = text_string_to_metric_families(self.send_request("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        key = (f"edgeadapt_{name}", labels)
        return next((item.value for item in samples if (item.name, item.labels) == key), None)


class ServerProcess(HttpClient):
    """Runs `serve` on a free port. `log_lines` has its stderr."""

    def __init__(self, path):
        command = [*SERVE_COMMAND, str(path), "--port=0", "--json"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdout=pipe, stderr=pipe, encoding="utf-8")
        self.log_lines = []
        self._log_thread = threading.Thread(
            target=self.log_lines.extend, args=[self.process.stderr]
        )
        self._log_thread.start()
        line = self.process.stdout.readline()
        assert line, self._log_thread.join() or self.log_lines
        super().__init__(json.loads(line)["url"])

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.process.kill()
        self._log_thread.join()
        self.process.communicate()
        if exception_info[0]:
            print("".join(self.log_lines))

    def terminate(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        self._log_thread.join(60)
        return self.process.wait(1)


class Broker:
    """Mosquitto with a password, which keeps its sessions across `kill` and `start`.

    With a `certificate`, whose key is beside it, `tls_url` is a second listener.
    """

    def __init__(self, directory, certificate=None):
        self.port = find_free_port()
        self.url = f"mqtt://user:{quote(BROKER_PASSWORD, safe='')}@127.0.0.1:{self.port}"
        password_path = directory / "passwords"
        command = ["mosquitto_passwd", "-c", "-b", password_path, "user", BROKER_PASSWORD]
        subprocess.run(command, check=True)
        self._database_path = directory / "mosquitto.db"
        self._config_path = directory / "mosquitto.conf"
        tls_listener = ""
        if certificate:
            tls_port = find_free_port()
            self.tls_url = f"{self.url.replace('mqtt', 'mqtts').rpartition(':')[0]}:{tls_port}"
            tls_listener = (
                f"listener {tls_port} 127.0.0.1\ncertfile {certificate}\n"
                f"keyfile {certificate.with_suffix('.key')}\n"
            )
        self._config_path.write_text(
            f"{tls_listener}"
            f"listener {self.port} 127.0.0.1\npassword_file {password_path}\nuser root\n"
            f"persistence true\npersistence_location {directory}/\nlog_dest none\n"
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self._process.kill()
        self._process.wait()

    def start(self):
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config_path])
        wait_until(self._is_listening)

    def kill(self):
        self._database_path.unlink(missing_ok=True)
        self._process.send_signal(signal.SIGUSR1)  # Saves the subscribers' sessions.
        wait_until(self._database_path.exists)
        self.__exit__()

    def _is_listening(self):
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0


class Subscriber:
    """A persistent session for all topics. It records `events`, and each topic's last payload."""

    def __init__(self, broker, client_id="subscriber"):
        self.events = []
        self.payloads = {}
        subscribed = threading.Event()
        self._client = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=False)
        self._client.username_pw_set("user", BROKER_PASSWORD)
        self._client.reconnect_delay_set(1, 1)
        self._client.on_message = self._record_message
        self._client.on_subscribe = lambda *arguments: subscribed.set()
        self._client.connect("127.0.0.1", broker.port)
        self._client.subscribe("#", qos=1)
        self._client.loop_start()
        assert subscribed.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._client.disconnect()
        self._client.loop_stop()

    def list_sensors(self):
        payloads = self.payloads.copy().items()
        return [json.loads(text) for topic, text in payloads if topic.endswith("/config") and text]

    def _record_message(self, client, user_data, message):
        self.payloads[message.topic] = message.payload.decode()
        if message.topic.endswith("/event"):
            self.events.append(json.loads(message.payload))


class WebhookReceiver:
    """Answers with `status`, and records the `events` that it accepts and the last `headers`.

    It answers 400 to an event whose label is in `rejected_labels`.
    """

    def __init__(self, certificate=None):
        self._certificate = certificate
        self.rejected_labels = []
        self.port = find_free_port()
        scheme = "https" if certificate else "http"
        self.url = f"{scheme}://hook:h00k-s3cret@127.0.0.1:{self.port}/s3cret-path"
        self.status = 204
        self.request_count = 0
        self.events = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.stop()

    def start(self):
        receiver = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = 400 if event["label"] in receiver.rejected_labels else receiver.status
                receiver.headers = self.headers
                receiver.request_count += 1
                if status < 300:
                    receiver.events.append(event)
                self.send_response_only(status)
                self.end_headers()

        self._server = http.server.HTTPServer(("127.0.0.1", self.port), Handler)
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate, self._certificate.with_suffix(".key"))
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
