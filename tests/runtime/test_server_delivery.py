"""Cameras, MQTT and the webhook of `serve`, through outages and restarts."""

import base64
import json
import re
import resource
import socket
import subprocess
import threading

import jinja2
import numpy as np
import pytest
from PIL import Image

from edgeadapt_runtime.server.lifecycle import run_server
from runtime_fixtures import CLASSES, encode_image, run_python
from server_fixtures import (
    IMAGES,
    Broker,
    HttpClient,
    ServerProcess,
    Subscriber,
    WebhookReceiver,
    list_unique_events,
    needs_mosquitto,
    wait_until,
    write_config,
)
from video_fixtures import GREEN_FRAME, RED_FRAME, write_video

HTTP_CAMERA = {"event_frames": 1}
BLACK_IMAGE = encode_image(Image.fromarray(np.zeros((32, 32, 3), np.uint8)))


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker


@pytest.fixture
def subscriber(broker):
    with Subscriber(broker) as subscriber:
        yield subscriber


@pytest.fixture
def webhook():
    with WebhookReceiver() as webhook:
        yield webhook


def format_tables(**destinations):
    return "".join(f'[{name}]\nurl = "{item.url}"\n' for name, item in destinations.items())


def list_labels(receiver, camera="gate"):
    events = list_unique_events(receiver.events)
    return [event["label"] for event in events if event["camera"] == camera]


def post_label_changes(client, count):
    """Cause `count` events, which must be a multiple of 3, and return their labels."""
    return [client.post_image("gate", IMAGES[index % 3])["label"] for index in range(count)]


def get_sensor_state(sensor, payloads):
    """Evaluate a discovery message as Home Assistant does, for `availability_mode: all`."""

    def render(config, topic):
        payload = payloads.get(topic)
        if payload and (template := config.get("value_template")):
            return jinja2.Template(template).render(value_json=json.loads(payload))
        return payload

    if any(render(item, item["topic"]) != "online" for item in sensor["availability"]):
        return None
    return render(sensor, sensor["state_topic"])


@needs_mosquitto
def test_home_assistant_sensor_follows_camera_and_last_will(broker, subscriber, tmp_path):
    name = "a/b #+ {{ 1 }} é"
    tables = format_tables(mqtt=broker)
    with ServerProcess(write_config(tmp_path, {name: HTTP_CAMERA}, tables)) as server:
        (sensor,) = wait_until(subscriber.list_sensors)
        assert (sensor["device"]["name"], sorted(sensor["options"])) == (name, sorted(CLASSES))
        assert sensor["state_topic"] == "edgeadapt/a%2Fb %23%2B {{ 1 }} é/state"
        (topic,) = (topic for topic in subscriber.payloads.copy() if topic.endswith("config"))
        assert re.fullmatch(r"homeassistant/sensor/[\w-]+/[\w-]+/config", topic, re.ASCII)
        assert get_sensor_state(sensor, subscriber.payloads) is None
        for image, state in [(IMAGES[0], CLASSES[0]), (BLACK_IMAGE, None), (IMAGES[1], CLASSES[1])]:
            server.post_image(name, image)
            wait_until(lambda state=state: get_sensor_state(sensor, subscriber.payloads) == state)
        with Subscriber(broker, "late") as late_subscriber:
            wait_until(lambda: get_sensor_state(sensor, late_subscriber.payloads) == CLASSES[1])
        wait_until(lambda: len(subscriber.events) == 3)
        assert [event["reason"] for event in subscriber.events] == [None, "covered", None]
    wait_until(lambda: get_sensor_state(sensor, subscriber.payloads) is None)

    with run_server(write_config(tmp_path, {"renamed": {}}, tables), 0):
        wait_until(lambda: subscriber.payloads[topic] == "")
        assert [item["device"]["name"] for item in subscriber.list_sensors()] == ["renamed"]
    wait_until(lambda: subscriber.payloads["edgeadapt/status"] == "offline")


@needs_mosquitto
def test_outages_full_disk_and_restart_lose_no_event(broker, subscriber, webhook, tmp_path):
    cameras = {"gate": HTTP_CAMERA | {"workspace": "site", "save_below": 1, "save_interval": 0}}
    path = write_config(tmp_path, cameras, format_tables(mqtt=broker, webhook=webhook))
    with ServerProcess(path) as server:
        # With a file size limit of 0, every write to a file fails, as on a full disk.
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
        expected = post_label_changes(server, 3)
        wait_until(lambda: list_labels(subscriber) == expected)

        broker.kill()
        expected += post_label_changes(server, 30)
        wait_until(lambda: list_labels(webhook) == expected)
        wait_until(lambda: any("only in memory" in line for line in server.log_lines))
        assert server.get_metric("pending_events", destination="mqtt") >= 30
        assert server.get_metric("saving_blocked", camera="gate") == 1
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)

        webhook.stop()
        broker.start()
        expected += post_label_changes(server, 30)
        wait_until(lambda: list_labels(subscriber) == expected)
        wait_until(lambda: server.get_metric("saved_images_total", camera="gate"))
        output = b"".join(server.send_request(path).body for path in ("/", "/cameras", "/metrics"))
        expected += post_label_changes(server, 9)
        assert server.terminate() == 0
        assert "s3cret" not in output.decode() + "".join(server.log_lines) + str(
            subscriber.payloads
        )
    wait_until(lambda: list_labels(subscriber) == expected)

    webhook.start()
    with run_server(path, 0):
        wait_until(lambda: list_labels(webhook) == expected)
    assert list_unique_events(webhook.events) == list_unique_events(subscriber.events)
    assert not list(tmp_path.glob(".queue/*/*"))


def test_webhook_is_retried_and_keeps_newest_events_of_full_queue(webhook, tmp_path):
    webhook.status = 302
    tables = format_tables(webhook=webhook) + "[queue]\nmax_events = 4"
    with run_server(write_config(tmp_path, {"gate": HTTP_CAMERA}, tables), 0) as info:
        client = HttpClient(info.url)
        labels = post_label_changes(client, 6)
        request_count = webhook.request_count
        wait_until(lambda: webhook.request_count >= request_count + 2)
        assert client.get_metric("discarded_events_total", destination="webhook") == 2
        webhook.status = 200
        wait_until(lambda: list_labels(webhook) == labels[2:])
    assert webhook.headers["Idempotency-Key"] == webhook.events[-1]["id"]
    assert base64.b64decode(webhook.headers["Authorization"].split()[1]) == b"hook:h00k-s3cret"


def test_rejected_event_does_not_block_later_events(webhook, tmp_path, caplog):
    webhook.rejected_labels = [CLASSES[0]]
    path = write_config(tmp_path, {"gate": HTTP_CAMERA}, format_tables(webhook=webhook))
    with run_server(path, 0) as info:
        client = HttpClient(info.url)
        post_label_changes(client, 6)
        wait_until(lambda: client.get_metric("pending_events", destination="webhook") == 0)
        assert client.get_metric("discarded_events_total", destination="webhook") == 2
    assert [event["label"] for event in webhook.events] == [*CLASSES[1:], *CLASSES[1:]]
    assert len(re.findall(f'Discarding the event .*"label": "{CLASSES[0]}"', caplog.text)) == 2


def test_webhook_that_rejects_every_event_loses_none(webhook, tmp_path):
    webhook.status = 400
    path = write_config(tmp_path, {"gate": HTTP_CAMERA}, format_tables(webhook=webhook))
    with run_server(path, 0) as info:
        labels = post_label_changes(HttpClient(info.url), 3)
        # Two retries of two requests each reach every event.
        request_count = webhook.request_count
        wait_until(lambda: webhook.request_count >= request_count + 5)
        webhook.status = 200
        wait_until(lambda: list_labels(webhook) == labels)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A certificate for 127.0.0.1. Its issuer, `ca.pem`, has no key usage extension."""
    directory = tmp_path_factory.mktemp("tls")
    (directory / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {key_options} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"req {key_options} -subj /CN=server -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions"
        " -out server.pem",
    ):
        command = ["openssl", *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory / "server.pem"


@needs_mosquitto
@pytest.mark.parametrize("ca_file_name", ["ca.pem", "server.pem", None])
def test_tls_destinations_get_events_only_if_trusted(ca_file_name, certificate, tmp_path):
    ca_line = f"ca_file = '{certificate.parent / ca_file_name}'\n" if ca_file_name else ""
    with (
        Broker(tmp_path, certificate) as broker,
        Subscriber(broker) as subscriber,
        WebhookReceiver(certificate) as webhook,
    ):
        tables = f'[mqtt]\nurl = "{broker.tls_url}"\n{ca_line}'
        tables += format_tables(webhook=webhook) + ca_line
        with run_server(write_config(tmp_path, {"gate": HTTP_CAMERA}, tables), 0) as info:
            client = HttpClient(info.url)
            labels = post_label_changes(client, 3)
            if ca_file_name:
                wait_until(lambda: list_labels(subscriber) == list_labels(webhook) == labels)
            else:
                wait_until(lambda: client.send_request("/").body.count(b"ca_file") == 2)
                assert subscriber.events == webhook.events == []


@needs_mosquitto
def test_mqtt_scheme_on_tls_port_is_reported(certificate, tmp_path):
    with Broker(tmp_path, certificate) as broker:
        tables = f'[mqtt]\nurl = "{broker.tls_url.replace("mqtts", "mqtt")}"'
        with run_server(write_config(tmp_path, {"gate": {}}, tables), 0) as info:
            wait_until(lambda: b"scheme mqtts" in HttpClient(info.url).send_request("/").body)


def test_stopped_server_ends_its_connection_attempts(unused_address, tmp_path):
    tables = f'[mqtt]\nurl = "mqtt://{unused_address}"'
    previous_threads = set(threading.enumerate())
    with run_server(write_config(tmp_path, {"gate": {}}, tables), 0) as info:
        wait_until(lambda: b"Cannot connect" in HttpClient(info.url).send_request("/").body)
    wait_until(lambda: set(threading.enumerate()) <= previous_threads)


SERVE_WITHOUT_OPENCV = """
import json, pathlib, sys, time, urllib.request
sys.modules["cv2"] = None
from edgeadapt_runtime.server.lifecycle import run_server
with run_server(pathlib.Path(sys.argv[1]), 0) as info:
    for _ in range(1000):
        camera = json.load(urllib.request.urlopen(f"{info.url}cameras/file"))
        if camera["state"] not in ("connecting", "streaming"):
            break
        time.sleep(0.05)
    urllib.request.urlopen(f"{info.url}frame.jpg?camera=file")
    print(camera["state"], camera["result"]["label"])
"""


def test_camera_is_served_without_opencv(tmp_path):
    write_video(tmp_path / "day.mp4", [GREEN_FRAME] * 3)
    path = write_config(tmp_path, {"file": {"source": "day.mp4"}})
    result = run_python(SERVE_WITHOUT_OPENCV, path)
    assert result.stdout == f"finished {CLASSES[1]}\n", result.stderr


@needs_mosquitto
def test_wrong_broker_password_is_reported(broker, tmp_path):
    tables = format_tables(mqtt=broker).replace("br0ker", "wrong")
    with run_server(write_config(tmp_path, {"gate": {}}, tables), 0) as info:
        wait_until(lambda: b"Not authorized" in HttpClient(info.url).send_request("/").body)


def test_dead_cameras_are_unavailable_and_delay_no_other(rtsp_camera, webhook, tmp_path):
    write_video(tmp_path / "day.mp4", [RED_FRAME] * 20 + [GREEN_FRAME] * 20)
    with socket.create_server(("127.0.0.1", 0)) as silent_listener:
        silent_url = f"rtsp://user:s3cret@127.0.0.1:{silent_listener.getsockname()[1]}/live"
        cameras = {
            "silent": {"source": silent_url, "timeout": 600},
            "yard": {"source": rtsp_camera.url, "fps": 4, "timeout": 30},
            "file": {"source": "day.mp4", "fps": 5, "event_frames": 1},
        }
        path = write_config(tmp_path, cameras, format_tables(webhook=webhook))
        with ServerProcess(path) as server:
            expected = [CLASSES[1]]
            wait_until(lambda: list_labels(webhook, "yard") == expected)
            rtsp_camera.kill_server()
            expected.append("unavailable")
            wait_until(lambda: list_labels(webhook, "yard") == expected)
            assert server.get_metric("camera_up", camera="yard") == 0
            output = server.send_request("/").body + server.send_request("/cameras").body

            wait_until(lambda: server.get_camera("file")["state"] == "finished")
            rtsp_camera.start_server()
            expected.append(CLASSES[1])
            wait_until(lambda: list_labels(webhook, "yard") == expected)
            assert server.get_metric("reconnections_total", camera="yard") >= 1
            assert server.post_image("yard", IMAGES[2])["label"] == CLASSES[2]
            assert server.get_camera("yard")["result"]["label"] == CLASSES[1]
            assert server.get_camera("silent")["state"] == "connecting"
            assert server.terminate() == 0
    assert list_labels(webhook, "file") == CLASSES[:2]
    assert "s3cret" not in output.decode() + "".join(server.log_lines)
