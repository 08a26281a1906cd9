"""The `predict` command on videos and RTSP streams: its output, redaction and termination."""

import json
import shutil
import signal
import subprocess
import sys
import traceback

import av
import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from edgeadapt_runtime import Regions, StreamError
from edgeadapt_runtime.cli import main
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE
from video_fixtures import GREEN_FRAME, PASSWORD, RED_FRAME, VIDEO_FRAMES, VIDEO_LABELS, write_video


def run_predict(*arguments):
    command = ["predict", FORMAT_1_BUNDLE, *arguments, "--backend", "cpu"]
    return CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)


def run_predict_json(*arguments):
    return [json.loads(line) for line in run_predict(*arguments, "--json").stdout.splitlines()]


def test_predict_redacts_rtsp_credentials_and_reports_rejected_login(classifier, rtsp_camera):
    records = run_predict_json(rtsp_camera.url, "--limit", 2)
    redacted_url = f"rtsp://***@127.0.0.1:{rtsp_camera.port}/yard"
    assert [record["input"] for record in records] == [redacted_url] * 2
    wrong_password_url = rtsp_camera.url.replace(PASSWORD, "wrong-word")
    with pytest.raises(StreamError, match="401") as caught:
        classifier.stream(wrong_password_url)
    assert caught.value.__context__ is None
    assert "wrong-word" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url_template",
    ["rtsp://me:hunter2@{}/a", "rtsp://me:a@b/c#hunter2@{}/a", "http://{}/a?user=me&pwd=hunter2"],
)
def test_cli_redacts_password_of_url_passed_as_wrong_argument(url_template, unused_address):
    url = url_template.format(unused_address)
    commands = [
        ["predict", url, "a.jpg"],
        ["check", "a", url],
        [url],
        ["predict", str(FORMAT_1_BUNDLE), "a.mp4", "--regions", url],
    ]
    for command in commands:
        result = CliRunner().invoke(main, command)
        assert result.exit_code
        assert "127.0.0.1" in result.output
        assert "hunter2" not in result.output


@pytest.mark.parametrize(
    ("suffix", "expected_suffix"),
    [
        ("/a?loginuse=me&loginpas=hunter2", "/a?loginuse=***&loginpas=***"),
        ("/a?pw=hunter2 two&channel=1", "/a?pw=***&channel=***"),
        ("/a?pw=one&hunter2", "/a?pw=***&***"),
        ("/a?hunter2==", "/a?***"),
        ("/user=me&pw=hunter2&stream=0.sdp", "/user=***&pw=***&stream=***"),
        ("/user=me_pw=hunter2", "/user=***"),
        ("/a?pw=p@hunter2", None),
    ],
)
def test_predict_redacts_every_url_parameter(suffix, expected_suffix, unused_address):
    (record,) = run_predict_json(f"http://{unused_address}{suffix}")
    expected = f"http://{unused_address}{expected_suffix}" if expected_suffix else "http://***"
    assert record["input"] == expected
    assert record["error"].startswith(f"Cannot open {expected}")
    assert "hunter2" not in record["error"]


def test_predict_mixes_videos_and_images_and_continues_after_invalid_input(video_path, tmp_path):
    empty_path = tmp_path / "empty.MOV"
    empty_path.touch()
    image_path = tmp_path / "green.png"
    cv2.imwrite(str(image_path), GREEN_FRAME)
    failure, *frames, image = run_predict_json(empty_path, video_path, image_path)
    assert "empty.MOV as a video" in failure["error"]
    assert [(frame["frame"], frame["label"]) for frame in frames] == list(enumerate(VIDEO_LABELS))
    assert image["label"] == CLASSES[1]
    assert run_predict(empty_path).exit_code == 1


def test_predict_prints_events_and_writes_annotated_video(video_path, tmp_path):
    annotated_path = tmp_path / "annotated.mp4"
    events = run_predict_json(video_path, "--events", 1, "--annotate", annotated_path)
    assert [(event["frame"], event["previous"], event["label"]) for event in events] == [
        (0, None, CLASSES[0]),
        (35, CLASSES[0], CLASSES[1]),
    ]
    # The frames 0 to 10 span the one second that confirms the first event.
    scores = [frame["score"] for frame in run_predict_json(video_path)[:11]]
    assert events[0]["score"] == pytest.approx(np.mean(scores), abs=1e-3)
    assert events[0]["available"] is True
    with av.open(str(annotated_path)) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(len(VIDEO_FRAMES)) / 10)
    difference = np.abs(frames[0].to_ndarray(format="rgb24") - RED_FRAME.astype(int))
    assert difference[:12, :50].mean() > 3 * difference[64:].mean()
    original_content = video_path.read_bytes()
    assert "exists" in run_predict(video_path, "--annotate", video_path).output
    assert video_path.read_bytes() == original_content


def test_predict_finishes_annotated_video_on_sigterm(rtsp_camera, tmp_path):
    path = tmp_path / "annotated.mp4"
    code = "from edgeadapt_runtime.cli import main; main()"
    arguments = ["predict", FORMAT_1_BUNDLE, rtsp_camera.url, "--backend=cpu", "--annotate", path]
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE
    ) as process:
        for _ in range(4):
            process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert process.returncode == 1
    with av.open(str(path)) as container:
        assert len(list(container.decode(video=0))) >= 3


def test_annotated_hd_video_keeps_its_colors(classifier, tmp_path):
    path = write_video(tmp_path / "hd.mp4", [np.full((64, 1280, 3), (30, 200, 60), np.uint8)])
    run_predict(path, "--annotate", tmp_path / "annotated.mp4")
    expected, actual = (
        next(classifier.stream(tmp_path / name)).frame[-1, -1].astype(int)
        for name in ("hd.mp4", "annotated.mp4")
    )
    assert np.abs(actual - expected).max() <= 5


def draw_caption(region_name, directory):
    """Return which pixels of the caption of `region_name` are ink: bool, shape (16, 512)."""
    directory.mkdir()
    path = write_video(directory / "in.mp4", [np.full((32, 512, 3), 255, np.uint8)])
    regions_path = directory / "regions.json"
    regions_path.write_text(json.dumps(Regions(512, 32, {region_name: (0, 0, 512, 32)}).to_json()))
    run_predict(path, "--regions", regions_path, "--annotate", directory / "out.mp4")
    with av.open(str(directory / "out.mp4")) as container:
        return next(container.decode(video=0)).to_ndarray(format="gray")[:16] < 80


def test_annotate_draws_different_japanese_names_differently(tmp_path):
    """This holds without a Japanese font too."""
    captions = [draw_caption(name, tmp_path / name) for name in ("満車", "空車")]
    assert np.sum(captions[0] != captions[1]) > 10


def test_annotate_draws_japanese_glyphs_with_installed_font(tmp_path):
    command = ["fc-list", ":lang=ja"]
    if not shutil.which(command[0]) or not subprocess.check_output(command):
        pytest.skip("needs a Japanese font")
    # The character for "three" is three horizontal strokes.
    ink = draw_caption("三", tmp_path / "three")[:, 6:11]
    is_stroke = ink.all(1).astype(int)
    assert np.sum(np.diff(is_stroke) == 1) == 3
