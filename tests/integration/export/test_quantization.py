"""int8 quantization for CPUs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import numpy_helper
from torch.nn import functional as F
from torchvision.ops import SqueezeExcitation

from edgeadapt_exporters.graph.editing import finalize_model
from edgeadapt_exporters.quantization.channel_equalization import equalize_channels
from edgeadapt_exporters.quantization.int8_cpu import quantize_int8_cpu
from edgeadapt_exporters.quantization.weight_rounding import round_kernels
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from support.datasets import generate_labeled_images, normalize_images
from support.export_fixtures import get_int8_conv_weights
from support.models import create_classifier, run_fit_without_adaptation
from support.reference import predict_scores


def test_exported_graphs_have_documented_versions_and_signature(exported_bundle):
    for name in ("model.onnx", "model.int8.onnx"):
        model = onnx.load(exported_bundle / name)
        assert model.ir_version == 8
        assert {opset.domain: opset.version for opset in model.opset_import} == {"": 18}
        (image,) = model.graph.input
        tensor_type = image.type.tensor_type
        assert (image.name, tensor_type.elem_type) == ("image", onnx.TensorProto.UINT8)
        shape = [dimension.dim_param or dimension.dim_value for dimension in tensor_type.shape.dim]
        assert shape == ["batch", 32, 32, 3]
        assert model.graph.output[0].name == "scores"


def test_int8_scores_are_close_to_fp32(exported_bundle):
    images = generate_labeled_images(20, seed=3)[0]
    fp32_scores = predict_scores(exported_bundle, images, precision="fp32")
    int8_scores = predict_scores(exported_bundle, images, precision="int8")
    assert 0 < np.abs(fp32_scores - int8_scores).max() < 0.05


def test_int8_weights_cannot_overflow_without_vnni(exported_bundle):
    """Without VNNI, two uint8 x int8 products are added in 16 bits, with saturation."""
    weights = get_int8_conv_weights(onnx.load(exported_bundle / "model.int8.onnx"))
    assert len(weights) == 2
    max_weight = max(np.abs(numpy_helper.to_array(tensor).astype(int)).max() for tensor in weights)
    assert 2 * 255 * max_weight <= 32767


def test_round_kernels_has_less_error_than_nearest_rounding_on_smooth_image():
    weight = np.random.default_rng(0).normal(0, 15, (32, 3, 7, 7))
    image = F.interpolate(torch.rand(1, 3, 12, 12), 64, mode="bilinear").double()

    def compute_rms_error(rounded_weight):
        return F.conv2d(image, torch.tensor(rounded_weight - weight)).square().mean().sqrt()

    assert compute_rms_error(round_kernels(weight, 64)) < compute_rms_error(weight.round()) / 2


def test_int8_first_layer_is_exact_on_uniform_images_including_borders(tmp_path):
    """The weights are exact in 7 bits, so only the input and its padding could add an error."""
    mean = (0.2, 0.4, 0.8)
    layer = torch.nn.Conv2d(3, 8, 7, 2, 3)
    layer.weight.data = torch.randint(-1, 2, layer.weight.shape) / 50
    result = run_fit_without_adaptation(tmp_path, create_classifier(layer), mean=mean, std=0.25)
    images = np.uint8([np.full((32, 32, 3), level) for level in (0, 77, 255)])
    model = quantize_int8_cpu(result.bundle / "model.onnx", images, 0)
    (convolution,) = (node for node in model.graph.node if node.op_type == "Conv")
    model.graph.output.append(onnx.ValueInfoProto(name=convolution.output[0]))
    session = OnnxRuntimeCpuEngine(model.SerializeToString())
    (feature_maps,) = session.infer_outputs(convolution.output[:], images)
    expected = layer(normalize_images(images, mean, 0.25)).detach()
    np.testing.assert_allclose(feature_maps, expected, atol=1e-3)


def create_unbalanced_bundle(directory, activation):
    """Fit an inverted residual block whose channels differ in range by a factor of 1,000."""
    torch.manual_seed(0)
    expansion = torch.nn.Conv2d(3, 16, 3, padding=1)
    depthwise = torch.nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False)
    ranges = torch.logspace(0, 3, 16)
    expansion.weight.data *= ranges.reshape(-1, 1, 1, 1)
    depthwise.weight.data /= ranges.reshape(-1, 1, 1, 1)
    gate = SqueezeExcitation(16, 4, activation)
    projection = torch.nn.Conv2d(16, 8, 1, groups=2)
    block = torch.nn.Sequential(expansion, activation(), depthwise, activation(), gate, projection)
    return run_fit_without_adaptation(directory, create_classifier(block)).bundle


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.SiLU, torch.nn.Hardswish])
def test_int8_preserves_channels_of_very_different_ranges(activation, tmp_path):
    model_path = create_unbalanced_bundle(tmp_path, activation) / "model.onnx"
    images = generate_labeled_images(8, seed=3)[0]
    expected = OnnxRuntimeCpuEngine(model_path).infer(images)[1]

    equalized_model = ir.load(model_path)
    equalize_channels(equalized_model, images)
    features = OnnxRuntimeCpuEngine(finalize_model(equalized_model).SerializeToString())
    np.testing.assert_allclose(features.infer(images)[1], expected, atol=1e-5)

    model = quantize_int8_cpu(model_path, images, 0)
    # The squeeze-and-excitation block is never quantized.
    assert len(get_int8_conv_weights(model)) == (3 if activation is torch.nn.ReLU else 1)
    error = OnnxRuntimeCpuEngine(model.SerializeToString()).infer(images)[1] - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected - expected.mean(0))
