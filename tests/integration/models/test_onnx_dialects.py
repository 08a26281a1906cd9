"""ONNX files in the forms that other exporters write, compared with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

from edgeadapt import EdgeAdaptError
from runtime_fixtures import CLASSES
from support.datasets import MEAN, STD, normalize_images
from support.models import load_model, run_fit, run_fit_without_adaptation
from support.parity import IMAGES, compute_source_scores
from support.reference import predict_scores

CONVOLUTION = "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)"
POOLING = "p = GlobalAveragePool(r) f = Flatten(p)"
TO_CHANNELS_FIRST = "t = Transpose<perm=[0,3,1,2]>(x) c = Conv<strides=[2,2]>(t, w)"
FLOAT_SHAPES = {"w": (8, 3, 3, 3), "w_gray": (8, 1, 3, 3), "w_hwio": (3, 3, 3, 8), "b": (8,)}
FLOAT_SHAPES |= {"w_dense": (8, 8), "w_head": (3, 8), "b_head": (3,)}


def create_model(stem=CONVOLUTION, pooling=POOLING, shape="1,3,32,32", opset=13, gain=0.3):
    """Build a classifier. `stem` computes c from x, and `pooling` computes f from r."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["": {opset}]>
        classifier (float[{shape}] x) => (float[1,3] y) {{
            {stem}
            n = BatchNormalization(c, positive, b, b, positive)
            r = LeakyRelu<alpha=0.5>(n)
            {pooling}
            logits = Gemm<transB=1>(f, w_head, b_head)
            y = Softmax<axis=1>(logits)
        }}""")
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.3, size) for name, size in FLOAT_SHAPES.items()}
    arrays |= {"w": arrays["w"] * gain / 0.3, "positive": rng.uniform(0.5, 2, 8)}
    used_names = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(array), name)
        for name, array in arrays.items()
        if name in used_names
    )
    return model


def save_model(model, directory):
    onnx.save(model, directory / "source.onnx")
    return directory / "source.onnx"


def run_original(path, inputs):
    """Return the file's last output for each input."""
    session = onnxruntime.InferenceSession(path)
    return [session.run(None, {"x": np.float32(image)[None]})[-1][0] for image in inputs]


def assert_trainable_and_equal(path, inputs, frames=IMAGES, classes=CLASSES, **options):
    source = load_model(path, classes=classes, **options)
    assert source.note is None
    expected = run_original(path, inputs)
    assert np.ptp(expected, axis=0).max() > 0.005
    np.testing.assert_allclose(compute_source_scores(source, frames), expected, atol=1e-4)
    return source


def test_import_accepts_ir_version_3(tmp_path):
    model = create_model(opset=7)
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
    )
    assert_trainable_and_equal(save_model(model, tmp_path), normalize_images(IMAGES))


def test_import_reads_core_ml_conversion_with_image_scaler_and_zipmap(tmp_path):
    stem = "s = ImageScaler<scale=1.0, bias=[-104.0,-117.0,-123.0]>(x) c = Conv(s, w)"
    model = create_model(stem, opset=7, gain=0.005)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(CLASSES, object), "names"))
    machine_learning = {"domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node("ArgMax", ["y"], ["index"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["names", "index"], ["top"], **machine_learning),
        helper.make_node("ZipMap", ["y"], ["map"], classlabels_strings=CLASSES, **machine_learning),
    ]
    model.graph.node.extend(nodes)
    string = onnx.TensorProto.STRING
    map_type = helper.make_map_type_proto(string, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("top", string, [1, 1]))
    model.graph.output.append(
        helper.make_value_info("map", helper.make_sequence_type_proto(map_type))
    )
    path = save_model(model, tmp_path)
    source = load_model(path)
    assert (source.labels, source.note) == (CLASSES, None)
    rows = run_original(path, IMAGES.transpose(0, 3, 1, 2))
    expected = [[row[name] for name in CLASSES] for row in rows]
    np.testing.assert_allclose(compute_source_scores(source, IMAGES), expected, atol=1e-4)


def test_import_converts_every_padding_at_any_size(tmp_path):
    stem = """
        a = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)
        m = MaxPool<kernel_shape=[2,3], auto_pad="SAME_LOWER">(a)
        v = AveragePool<kernel_shape=[3,3], auto_pad="SAME_UPPER">(a)
        s = Add(m, v)
        u = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(s)
        k = AveragePool<kernel_shape=[3,3], pads=[0,1,2,1], count_include_pad=1>(u)
        q = Add(u, k)
        c = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,0,1]>(q)"""
    path = save_model(create_model(stem, shape="N,3,H,W"), tmp_path)
    source = assert_trainable_and_equal(path, normalize_images(IMAGES), size=32)
    odd_images = IMAGES[:, :27, :29]
    scores = source.network(torch.tensor(odd_images)).softmax(1)
    np.testing.assert_allclose(scores, run_original(path, normalize_images(odd_images)), atol=1e-5)


def test_model_with_same_padding_adapts_and_reloads(support_directory, tmp_path):
    stem = 'c = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)'
    path = save_model(create_model(stem), tmp_path)
    result = run_fit(support_directory, path, tmp_path / "out", method="lccs", mean=MEAN, std=STD)
    assert result.adaptation.batchnorm_layers == 1
    reloaded = load_model(path, weights=result.bundle)
    expected = predict_scores(result.bundle, IMAGES)
    np.testing.assert_allclose(compute_source_scores(reloaded, IMAGES), expected, atol=1e-4)


def test_head_only_bundle_reloads_into_convertible_graph(tmp_path, monkeypatch):
    """An earlier release may have frozen a trunk that this one converts."""
    path = save_model(create_model(), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("onnx2torch.convert", None)
        result = run_fit_without_adaptation(tmp_path, path)
    assert "Only the head" in result.model_note
    assert_trainable_and_equal(path, normalize_images(IMAGES), classes=None, weights=result.bundle)


@pytest.mark.parametrize(
    ("shape", "stem"),
    [
        ("N,C,H,W", CONVOLUTION),
        ("N,C,32,32", "c = Conv(x, w_gray)"),
        ("N,32,32,C", TO_CHANNELS_FIRST),
        ("N,H,W,C", TO_CHANNELS_FIRST),
    ],
)
def test_import_finds_dynamic_channel_axis(shape, stem, tmp_path):
    frames = IMAGES[..., :1].repeat(3, -1) if "gray" in stem else IMAGES
    inputs = normalize_images(frames, 0.5, 0.25)[:, : 1 if "gray" in stem else 3]
    if shape.endswith("C"):
        inputs = inputs.permute(0, 2, 3, 1)
    path = save_model(create_model(stem, shape=shape), tmp_path)
    assert_trainable_and_equal(path, inputs, frames, size=32, mean=0.5, std=0.25)


@pytest.mark.parametrize(
    ("stem", "pooling"),
    [
        (
            "t = Transpose<perm=[0,3,1,2]>(x) k = Transpose<perm=[3,2,0,1]>(w_hwio) c = Conv(t, k)",
            POOLING,
        ),
        (
            TO_CHANNELS_FIRST,
            "l = Transpose<perm=[0,2,3,1]>(r) f = ReduceMean<axes=[1,2], keepdims=0>(l)",
        ),
        (
            TO_CHANNELS_FIRST,
            "a = Constant<value_ints=[2,3]>() p = GlobalAveragePool(r) f = Squeeze(p, a)",
        ),
        (TO_CHANNELS_FIRST, "p = GlobalMaxPool(r) f = Flatten(p)"),
        (
            TO_CHANNELS_FIRST,
            """p = AveragePool<kernel_shape=[5,15], strides=[5,15]>(r)
            l = Transpose<perm=[0,2,3,1]>(p) s = Constant<value_ints=[-1,8]>() g = Reshape(l, s)
            i = Constant<value_ints=[-1,3,8]>() h = Reshape(g, i)
            f = ReduceMean<axes=[1], keepdims=0>(h)""",
        ),
        (
            TO_CHANNELS_FIRST,
            """l = Transpose<perm=[0,2,3,1]>(r) m = MatMul(l, w_dense) a = Add(m, b)
            s = Constant<value_ints=[1,225,8]>() g = Reshape(a, s)
            f = ReduceMean<axes=[1], keepdims=0>(g)""",
        ),
        (
            TO_CHANNELS_FIRST,
            """p = GlobalAveragePool(r) l = Transpose<perm=[0,2,3,1]>(p) s = Shape(l)
            i = Constant<value_ints=[0]>() j = Constant<value_ints=[1]>() z = Cast<to=6>(s)
            a = Slice(z, i, j) e = Constant<value=int32[1] {8}>() k = Concat<axis=0>(a, e)
            u = Cast<to=7>(k) f = Reshape(l, u)""",
        ),
        (
            TO_CHANNELS_FIRST,
            """low = Constant<value_float=0.0>() high = Constant<value_float=6.0>()
            a = Max(r, low) m = Min(a, high) h = Clip(m, , high)
            p = GlobalAveragePool(h) f = Flatten(p)""",
        ),
        (
            """s = Constant<value_ints=[0,0,0,0,0,1,1,0]>() e = Pad(x, s)
            t = Transpose<perm=[0,3,1,2]>(e) c = Conv<strides=[2,2]>(t, w)""",
            POOLING,
        ),
        (
            """i = Constant<value_ints=[-1]>() j = Constant<value_ints=[-2147483648]>()
            k = Constant<value_ints=[3]>() e = Slice(x, i, j, k, i)
            t = Transpose<perm=[0,3,1,2]>(e) c = Conv<strides=[2,2]>(t, w)""",
            POOLING,
        ),
    ],
    ids=[
        *("transposed-weights", "reduce-mean", "squeeze", "global-max-pool", "flatten"),
        *("dense-on-map", "computed-shape", "relu6", "pad", "reversed-channels"),
    ],
)
def test_import_converts_channels_last_graphs(stem, pooling, tmp_path):
    path = save_model(create_model(stem, pooling, "1,32,32,3"), tmp_path)
    inputs = normalize_images(IMAGES, 0.5, 0.25).permute(0, 2, 3, 1)
    assert_trainable_and_equal(path, inputs, mean=0.5, std=0.25)


GETI_PROPERTIES = {
    "model_info labels": " ".join(name.replace(" ", "_") for name in CLASSES),
    "model_info otx_version": "2.4.0",
    "model_info reverse_input_channels": "False",
    "model_info resize_type": "crop",
    "model_info mean_values": "123.675 116.28 103.53",
    "model_info scale_values": "58.395 57.12 57.375",
}
GETI_UNIT_RANGE_PROPERTIES = GETI_PROPERTIES | {
    "model_info intensity_mode": "scale_to_unit",
    "model_info mean_values": "0.485 0.456 0.406",
    "model_info scale_values": "0.229 0.224 0.225",
}
NAMES_PROPERTY = {"names": repr(dict(enumerate(CLASSES)))}
WIDE_FRAMES = np.concatenate([IMAGES[::-1], IMAGES, np.roll(IMAGES, 2, 0)], axis=2)


@pytest.mark.parametrize(
    ("properties", "mean", "std"),
    [
        (GETI_PROPERTIES, MEAN, STD),
        (GETI_UNIT_RANGE_PROPERTIES, MEAN, STD),
        (NAMES_PROPERTY | {"stride": "32"}, MEAN, STD),
        (NAMES_PROPERTY | {"stride": "1", "author": "Ultralytics"}, 0, 1),
    ],
    ids=["geti", "geti-unit-range", "yolov5", "ultralytics"],
)
def test_import_applies_center_crop_and_scaling_of_producer(properties, mean, std, tmp_path):
    model = create_model()
    helper.set_model_props(model, properties)
    inputs = normalize_images(IMAGES, mean, std)
    source = assert_trainable_and_equal(save_model(model, tmp_path), inputs, WIDE_FRAMES, None)
    assert [label.replace("_", " ") for label in source.labels] == CLASSES
    assert source.inputs.assumed_options == []


def test_import_stretches_frame_for_non_square_ultralytics_model(tmp_path):
    model = create_model(shape="1,3,16,32")
    helper.set_model_props(model, NAMES_PROPERTY | {"author": "Ultralytics"})
    images = IMAGES[:, :16]
    inputs = normalize_images(images, 0, 1)
    source = assert_trainable_and_equal(save_model(model, tmp_path), inputs, images, None)
    assert source.inputs.preprocessing.get_visible_box(100, 100) == (0, 0, 100, 100)


@pytest.mark.parametrize(
    ("pixel_range", "low", "high"),
    [("NominalRange_0_255", 0, 255), ("NominalRange_16_235", 16, 235), ("Normalized_1_1", -1, 1)],
)
def test_import_applies_image_metadata(pixel_range, low, high, tmp_path):
    model = create_model(gain=1 / (high - low))
    properties = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": pixel_range}
    helper.set_model_props(model, properties)
    inputs = low + (high - low) / 255 * IMAGES[..., ::-1].transpose(0, 3, 1, 2)
    assert_trainable_and_equal(save_model(model, tmp_path), inputs)


def test_import_rejects_multi_label_geti_model(tmp_path):
    model = create_model()
    helper.set_model_props(model, GETI_PROPERTIES | {"model_info multilabel": "True"})
    with pytest.raises(EdgeAdaptError, match="is a multilabel model"):
        load_model(save_model(model, tmp_path))


def test_import_error_does_not_call_valid_file_incomplete(tmp_path):
    pooling = "s = Constant<value_ints=[1,8,256]>() g = Reshape(r, s) "
    pooling += "f = ReduceMean<axes=[2], keepdims=0>(g)"
    path = save_model(create_model(pooling=pooling, shape="1,3,H,W"), tmp_path)
    with pytest.raises(EdgeAdaptError, match=r"loads in ONNX Runtime.* check size"):
        load_model(path, classes=CLASSES)
    assert load_model(path, classes=CLASSES, size=32).labels == CLASSES
