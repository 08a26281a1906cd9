"""The accuracy gate and the mixed-precision search."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import edgeadapt
from edgeadapt_exporters.quantization.int8_cpu import quantize_int8_cpu
from edgeadapt_exporters.validation.accuracy_gate import INT8_LIMITS, evaluate_gate
from edgeadapt_exporters.variant_builder import VARIANT_RECIPES
from edgeadapt_runtime import Classifier
from runtime_fixtures import read_directory_contents
from support.cli import run_cli, run_cli_expecting_error
from support.export_fixtures import get_int8_conv_weights
from support.models import run_fit


@pytest.fixture
def install_faulty_quantizer(bundle, monkeypatch):
    """Remove the bundle's int8 variant, and return a function that breaks the quantizer.

    The faulty quantizer reverses the output channels of the first layer that it quantizes: in
    every candidate if `always` is set, otherwise only if that is the model's first layer.
    """
    edgeadapt.export(bundle, precision="fp32")

    def install(always):
        def quantize_with_fault(model_path, calibration_images, fp32_layer_count):
            model = quantize_int8_cpu(model_path, calibration_images, fp32_layer_count)
            if always or not fp32_layer_count:
                tensor = get_int8_conv_weights(model)[0]
                reversed_weight = numpy_helper.to_array(tensor)[::-1]
                tensor.CopyFrom(numpy_helper.from_array(reversed_weight, tensor.name))
            return model

        recipe = replace(VARIANT_RECIPES["int8"], convert=quantize_with_fault)
        monkeypatch.setitem(VARIANT_RECIPES, "int8", recipe)

    return install


def test_gate_rejects_corrupted_variant(bundle, install_faulty_quantizer):
    install_faulty_quantizer(always=True)
    original_contents = read_directory_contents(bundle)
    message = run_cli_expecting_error("export", bundle, "--precision", "int8")
    assert "fails the accuracy gate" in message
    assert "--precision auto" in message
    with pytest.raises(edgeadapt.EdgeAdaptError, match='precision="auto"'):
        edgeadapt.export(bundle, precision="int8")
    assert read_directory_contents(bundle) == original_contents
    result = edgeadapt.export(bundle)
    assert [attempt.augmented_gate.passed for attempt in result.attempts] == [False, False]
    assert not (bundle / "model.int8.onnx").exists()
    assert Classifier(bundle).precision == "fp32"


def test_search_keeps_sensitive_layers_in_fp32(bundle, install_faulty_quantizer):
    install_faulty_quantizer(always=False)
    attempts = edgeadapt.export(bundle).attempts
    outcomes = [(attempt.fp32_layer_count, attempt.augmented_gate.passed) for attempt in attempts]
    assert outcomes == [(0, False), (1, True)]
    assert attempts[-1].augmented_gate.image_count >= 300
    assert len(get_int8_conv_weights(onnx.load(bundle / "model.int8.onnx"))) == 1


def test_gate_detects_one_lost_class_and_score_changes_without_flips():
    reference = np.eye(50, dtype=np.float32).repeat(12, 0)
    evaluate_scores = partial(evaluate_gate, reference, limits=INT8_LIMITS)
    assert evaluate_scores(reference).passed
    without_first_class = reference.copy()
    without_first_class[:12] = reference[12]
    assert evaluate_scores(without_first_class).flip_rate == 0.02
    assert not evaluate_scores(without_first_class).passed
    assert not evaluate_scores(0.9 * reference + 0.1 / 50).passed
    assert not evaluate_scores(reference * np.nan).passed


def test_export_summary_states_tolerated_flip_count(support_directory, source_model, tmp_path):
    bundle = run_fit(support_directory, source_model, tmp_path / "out", method="lccs").bundle
    assert "not counting 2 flips per class" in " ".join(run_cli("export", bundle).stdout.split())
