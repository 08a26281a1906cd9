"""`diagnose`, against a direct computation of the statistics."""

import pytest
import torch
from PIL import Image
from torch import nn

import edgeadapt
from support.cli import run_cli, run_cli_expecting_error, run_cli_json
from support.datasets import generate_labeled_images, normalize_images, write_images
from support.models import create_classifier


@torch.no_grad()
def test_diagnose_matches_two_pass_statistics(model_with_shifted_statistics, tmp_path):
    model = model_with_shifted_statistics
    images, _ = generate_labeled_images(160, seed=3)
    result = edgeadapt.diagnose(model, write_images(tmp_path / "data", images), size=32)
    assert [shift.name for shift in result.layers] == ["1", "4"]
    for shift in result.layers:
        layer = model[int(shift.name)]
        activations = model[: int(shift.name)](normalize_images(images))
        mean = activations.double().mean((0, 2, 3))
        variance = (activations - mean[:, None, None]).square().mean((0, 2, 3))
        std_difference = (variance + layer.eps).sqrt() - (layer.running_var + layer.eps).sqrt()
        assert shift.esm_mean == pytest.approx(float((mean - layer.running_mean).norm()), abs=1e-5)
        assert shift.esm_std == pytest.approx(float(std_difference.norm()), abs=1e-5)


def test_diagnose_advises_by_shift_and_never_overwrites_plots(
    custom_model_args, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    images, _ = generate_labeled_images(12, seed=3)
    cases = {"match these images": images, "run fit.": images // 3, "too few": images[:5]}
    for index, (expected_advice, case_images) in enumerate(cases.items()):
        data_directory = write_images(tmp_path / str(index), case_images)
        output = run_cli("diagnose", *custom_model_args[1:], "--data", data_directory).stdout
        assert expected_advice in output.splitlines()[-1]
    assert [Image.open(path).format for path in tmp_path.glob("*.png")] == ["PNG"] * 3


def test_diagnose_accepts_bundle_and_rejects_model_without_batchnorm(
    custom_model_args, exported_bundle, support_directory, tmp_path
):
    options = ["--data", support_directory, "--plot", tmp_path / "shift.svg"]
    result = run_cli_json("diagnose", custom_model_args[1], "--weights", exported_bundle, *options)
    assert {"name", "esm_mean", "esm_std"} <= set(result["layers"][0])
    assert "must end in" in run_cli_expecting_error(
        "diagnose", exported_bundle, "--data", support_directory, "--plot", "a.txt"
    )
    with pytest.raises(edgeadapt.EdgeAdaptError, match="no BatchNorm"):
        edgeadapt.diagnose(create_classifier(nn.Conv2d(3, 8, 3)), support_directory)
