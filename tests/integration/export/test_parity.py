"""The parity check accepts amplified float32 rounding, and rejects an incorrect graph."""

import numpy as np
import pytest
import safetensors.numpy
from onnx import numpy_helper
from torch import nn

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_exporters import initial_export
from edgeadapt_exporters.graph.torch_export import export_to_onnx
from edgeadapt_exporters.validation.parity import PARITY_TOLERANCE
from support.datasets import generate_labeled_images, normalize_images
from support.models import (
    create_classifier,
    create_small_model,
    randomize_batchnorm,
    run_fit_without_adaptation,
)


@pytest.fixture
def ill_conditioned_model():
    """Its logits are small differences between large sums, as after a very sharp head."""
    model = create_classifier(nn.Conv2d(3, 64, 3, 2), nn.BatchNorm2d(64), width=64)
    model = randomize_batchnorm(model).requires_grad_(False)
    model[1].bias += 10_000
    model[-1].bias -= model(normalize_images(generate_labeled_images(2)[0])).mean(0)
    return model


def test_parity_check_accepts_amplified_rounding(ill_conditioned_model, tmp_path):
    result = run_fit_without_adaptation(tmp_path, ill_conditioned_model)
    assert result.largest_difference > PARITY_TOLERANCE
    assert edgeadapt.export(result.bundle, precision="fp32").largest_difference > PARITY_TOLERANCE


@pytest.mark.parametrize(("is_ill_conditioned", "logit_error"), [(False, 0.002), (True, 0.1)])
def test_parity_check_rejects_wrong_graph(
    is_ill_conditioned, logit_error, ill_conditioned_model, monkeypatch, tmp_path
):
    def export_with_wrong_bias(*arguments):
        exported = export_to_onnx(*arguments)
        (head,) = (node for node in exported.graph.node if node.op_type == "Gemm")
        (bias,) = (tensor for tensor in exported.graph.initializer if tensor.name == head.input[2])
        wrong_bias = numpy_helper.to_array(bias) + np.float32([logit_error, 0, 0])
        bias.CopyFrom(numpy_helper.from_array(wrong_bias, bias.name))
        return exported

    monkeypatch.setattr(initial_export, "export_to_onnx", export_with_wrong_bias)
    model = ill_conditioned_model if is_ill_conditioned else create_small_model()
    with pytest.raises(EdgeAdaptError, match="differs from PyTorch"):
        run_fit_without_adaptation(tmp_path, model)


@pytest.mark.parametrize(("is_ill_conditioned", "score_error"), [(False, 3e-4), (True, 0.02)])
def test_export_recheck_rejects_wrong_scores(
    is_ill_conditioned, score_error, ill_conditioned_model, tmp_path
):
    model = ill_conditioned_model if is_ill_conditioned else create_small_model()
    bundle = run_fit_without_adaptation(tmp_path, model).bundle
    samples_path = bundle / "private" / "samples.safetensors"
    samples = safetensors.numpy.load(samples_path.read_bytes())
    samples["view_scores"] = samples["view_scores"] + np.float32(score_error)
    safetensors.numpy.save_file(samples, samples_path)
    with pytest.raises(EdgeAdaptError, match="differs from PyTorch"):
        edgeadapt.export(bundle, precision="fp32")
