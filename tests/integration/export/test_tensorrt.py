"""The graphs for TensorRT, built with NVIDIA's real parser and builder (TensorRT-RTX)."""

import copy
import sys

import numpy as np
import onnx
import pytest
import timm
from onnx.numpy_helper import to_array

import edgeadapt
from edgeadapt_exporters.variant_builder import VARIANT_RECIPES
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.backends import tensorrt_builder
from edgeadapt_runtime.bundle.manifest import read_variants
from fake_gpu import install_fake_gpu
from runtime_fixtures import read_directory_contents
from support.cli import run_cli, run_cli_json
from support.datasets import generate_labeled_images, write_class_directories
from support.models import randomize_batchnorm, run_fit, run_fit_without_adaptation
from support.reference import predict_scores

IMAGES = generate_labeled_images(4, seed=4)[0]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def build_plan():
    pytest.importorskip("tensorrt_rtx")
    return tensorrt_builder.build_plan


def convert_for_tensorrt(bundle, calibration_images=IMAGES):
    """Return the fp32, fp16 and int8-trt ONNX models by name, without the accuracy gate."""
    model_path = bundle / "model.onnx"
    models = {"fp32": onnx.load(model_path)}
    for name in ("fp16", "int8-trt"):
        models[name] = VARIANT_RECIPES[name].convert(model_path, calibration_images, 0)
        onnx.checker.check_model(models[name], full_check=True)
    return models


def create_extreme_model(source_model, case):
    """Return a nearly equivalent model with values that a low precision cannot represent."""
    model = copy.deepcopy(source_model).requires_grad_(False)
    if case == "dead channels":
        model[1].weight[:2] = 0
        model[1].bias[:2] = 0
        model[3].weight[:2] = 0
    else:
        factor = {"huge activations": 1e5, "huge weights": 1e-7}[case]
        model[1].weight *= factor
        model[1].bias *= factor
        model[3].weight /= factor
    return model


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenetv3_small_100", "efficientnet_b0", "densenet121", "resnet50_gn"]
)
def test_engines_build_at_every_precision(name, build_plan, support_directory, tmp_path):
    # The shallow configurations have every block type, and build in a fraction of the time.
    model_arguments = {
        "resnet50_gn": {"layers": (2, 1, 1, 1)},
        "densenet121": {"block_config": (3, 3, 3, 3)},
    }.get(name, {})
    model = randomize_batchnorm(timm.create_model(name, num_classes=3, **model_arguments))
    method = "auto" if name.endswith("_gn") else "lccs"
    options = {"method": method, "size": 64, "epochs": 0, "head": "centroid"}
    bundle = run_fit(support_directory, model, tmp_path / "out", **options).bundle
    onnx_models = convert_for_tensorrt(bundle, generate_labeled_images(1, size=64)[0])
    for onnx_model in onnx_models.values():
        assert len(build_plan(onnx_model.SerializeToString(), (64, 64, 3))) > 1e6
    assert onnx_models["fp16"].ByteSize() < 0.6 * onnx_models["fp32"].ByteSize()


@pytest.mark.parametrize("options", [{"color": "bgr"}, {"head": "finetuned"}])
def test_engines_build_with_new_class_and_classes_without_support(
    options, build_plan, source_model, tmp_path
):
    counts = {"red lamp": 2, "green lamp": 2, "blue lamp": 0, "amber": 2}
    support_directory = write_class_directories(tmp_path / "support", counts)
    bundle = run_fit(support_directory, source_model, tmp_path / "out", **options).bundle
    for onnx_model in convert_for_tensorrt(bundle).values():
        assert build_plan(onnx_model.SerializeToString(), (32, 32, 3))


def test_int8_graph_follows_tensorrt_qdq_rules(tmp_path):
    model = randomize_batchnorm(timm.create_model("resnet10t", num_classes=3))
    bundle = run_fit_without_adaptation(tmp_path, model).bundle
    graph = convert_for_tensorrt(bundle)["int8-trt"].graph
    initializers = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    producer_types = {node.output[0]: node.op_type for node in graph.node}
    for node in graph.node:
        input_producers = [producer_types.get(name) for name in node.input]
        if node.op_type == "QuantizeLinear":
            assert (initializers[node.input[1]] > 0).all()
            zero_point = initializers[node.input[2]]
            assert zero_point.dtype == np.int8
            assert not zero_point.any()
        elif node.op_type == "Conv":
            assert input_producers == ["DequantizeLinear", "DequantizeLinear", None]
        elif node.op_type == "Add":
            assert sorted(input_producers) == ["Conv", "DequantizeLinear"]


@pytest.mark.usefixtures("build_plan")
@pytest.mark.parametrize("case", ["huge activations", "huge weights", "dead channels"])
def test_extreme_values_give_correct_scores_and_valid_engines(
    case, source_model, support_directory, tmp_path
):
    model = create_extreme_model(source_model, case)
    bundle = run_fit(support_directory, model, tmp_path / "out", method="lccs").bundle
    result = edgeadapt.export(bundle, trt=True)
    assert [engine.error for engine in result.engines] == [None] * 3
    expected = predict_scores(bundle, IMAGES, precision="fp32")
    for name, variant in read_variants(bundle).items():
        if name != "fp32":
            session = VARIANT_RECIPES[name].create_session(onnx.load(variant.path))
            np.testing.assert_allclose(session.infer_scores(IMAGES), expected, atol=0.05)


def test_fp16_simulation_overflows(source_model, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeadapt_exporters.quantization.fp16._ACTIVATION_HEADROOM", 1e-9)
    model = create_extreme_model(source_model, "huge activations")
    bundle = run_fit_without_adaptation(tmp_path, model).bundle
    session = VARIANT_RECIPES["fp16"].create_session(convert_for_tensorrt(bundle)["fp16"])
    assert not np.isfinite(session.infer_scores(IMAGES)).all()


def test_fp16_simulation_rounds_activations(source_model, tmp_path):
    bundle = run_fit_without_adaptation(tmp_path, source_model).bundle
    model = convert_for_tensorrt(bundle)["fp16"]
    pooled_name = next(node for node in model.graph.node if node.op_type == "Flatten").input[0]
    model.graph.output.append(
        onnx.helper.make_tensor_value_info(pooled_name, onnx.TensorProto.FLOAT, None)
    )
    session = VARIANT_RECIPES["fp16"].create_session(model)
    features, scores = session.infer_outputs([pooled_name, "scores"], IMAGES)
    assert np.array_equal(features, features.astype(np.float16))
    assert 0 < np.abs(scores - predict_scores(bundle, IMAGES)).max() < 2e-3


@pytest.mark.usefixtures("build_plan")
def test_export_writes_engines_to_bundle_and_deployed_copy(bundle, tmp_path):
    result = run_cli_json("export", bundle, "--trt", "--deploy", tmp_path / "deploy")
    assert [engine["precision"] for engine in result["engines"]] == ["fp32", "fp16", "int8"]
    deployed_files = read_directory_contents(tmp_path / "deploy")
    assert sum(name.endswith(".engine") for name in deployed_files) == 3
    assert not any(tmp_path.name.encode() in content for content in deployed_files.values())
    edgeadapt.export(bundle)
    bundle_files = read_directory_contents(bundle)
    for name, content in deployed_files.items():
        assert not name.startswith("model.") or bundle_files[name] == content


def test_export_without_tensorrt_writes_graphs_and_prints_build_command(bundle, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    result = run_cli("export", bundle, "--trt")
    assert result.exit_code == 0
    for text in ("No engine was built", "pip install", "edgeadapt-runtime build"):
        assert text in result.stdout
    assert set(read_variants(bundle)) == {"fp32", "fp16", "int8", "int8-trt"}


@pytest.mark.parametrize("change", [None, "other gpu", "truncated", "new fit"])
def test_bundled_engine_is_used_only_if_it_matches_model_and_gpu(
    change, bundle, source_model, support_directory, monkeypatch
):
    gpu = install_fake_gpu(monkeypatch)
    assert all(engine.checked for engine in edgeadapt.export(bundle, trt=True).engines)
    engine_path = bundle / "model.fp32.engine"
    plan = engine_path.read_bytes()
    gpu.build_count = 0
    if change == "new fit":
        run_fit(support_directory, source_model, bundle, head="source")
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", str(bundle.parent / "device"))
    engine_path.write_bytes(plan[:-50] if change == "truncated" else plan)
    if change == "other gpu":
        gpu.name += " Ti"
    scores = predict_scores(bundle, IMAGES, backend="tensorrt", precision="fp32")
    expected = predict_scores(bundle, IMAGES, backend="cpu", precision="fp32")
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert gpu.build_count == (0 if change is None else 1)
    assert gpu.violations == []
    assert Classifier(bundle, backend="tensorrt", precision="fp32", allow_build=False).labels


def test_self_check_scores_are_distinct_and_unsaturated_for_confident_model(source_model, tmp_path):
    model = copy.deepcopy(source_model).requires_grad_(False)
    model[-1].weight *= 5
    bundle = run_fit_without_adaptation(tmp_path, model).bundle
    scores = read_variants(bundle)["fp32"].verify().self_check.scores
    assert scores.max() <= 0.9
    assert min(np.abs(scores[index] - scores[index - 1]).max() for index in range(3)) >= 0.2
