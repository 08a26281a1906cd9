"""PyAV, pillow-heif and OpenVINO are imported only by the operations that need them."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from edgeadapt_runtime import ImageError
from edgeadapt_runtime.image.decoding import read_image
from runtime_fixtures import FORMAT_1_BUNDLE, FRAMES, run_python

HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
CLI_WITHOUT_OPTIONAL_LIBRARIES = """
import sys
sys.modules.update(av=None, pillow_heif=None, openvino=None)
from edgeadapt_runtime.cli import main
main()
"""


def run_cli_without_optional_libraries(*arguments):
    return run_python(CLI_WITHOUT_OPTIONAL_LIBRARIES, *arguments)


def test_predict_reads_directory_without_optional_libraries(tmp_path):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for name in ("a.jpg", "b.png"):
        Image.fromarray(FRAMES[0]).save(image_directory / name)
    (image_directory / "c.jpg").write_bytes(b"corrupt")
    result = run_cli_without_optional_libraries(
        "predict", FORMAT_1_BUNDLE, image_directory, "--json"
    )
    jpeg, png, corrupt = map(json.loads, result.stdout.splitlines())
    assert jpeg["label"] == png["label"]
    assert "not an image" in corrupt["error"]


@pytest.mark.parametrize("command", [["check"], ["bench", "--seconds", 0, "--precision", "fp32"]])
def test_command_runs_without_optional_libraries(command):
    result = run_cli_without_optional_libraries(*command, FORMAT_1_BUNDLE)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("name", "requirement"), [("a.heic", "pillow-heif"), ("a.mp4", "av")])
def test_predict_reports_install_command_for_missing_decoder(name, requirement, tmp_path):
    (tmp_path / name).write_bytes(HEIC_HEADER)
    result = run_cli_without_optional_libraries("predict", FORMAT_1_BUNDLE, tmp_path / name)
    assert result.returncode == 1
    assert result.stderr.endswith(f"pip install {requirement}\n")
    assert "Traceback" not in result.stderr
    assert "Cannot read" not in result.stderr


def test_read_image_decodes_heif_on_demand(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    expected = np.full((64, 64, 3), (200, 100, 50), np.uint8)
    encoded = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(expected)).save(encoded, quality=95)
    path = tmp_path / "heif-with-another-extension.jpg"
    path.write_bytes(encoded.getvalue())
    for source in (path, encoded.getvalue()):
        np.testing.assert_allclose(read_image(source), expected, atol=4)
    with pytest.raises(ImageError, match="Cannot read"):
        read_image(HEIC_HEADER)
