"""Export a PyTorch classifier to a BatchNorm-free ONNX model."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as common_passes
from torch import Tensor, nn
from torch.export import ExportedProgram

from edgeadapt_exporters.graph.aten_converters import UnsupportedProgramError
from edgeadapt_exporters.graph.aten_translation import translate_program
from edgeadapt_exporters.graph.editing import IR_VERSION, OPSET_VERSION, finalize_model
from edgeadapt_exporters.graph.onnx_subgraph import replace_placeholder
from edgeadapt_exporters.graph.passes.add_statistics_output import add_statistics_output
from edgeadapt_exporters.graph.passes.fold_batchnorm import add_missing_conv_biases, fold_batchnorm
from edgeadapt_exporters.graph.passes.fold_padding import fold_padding
from edgeadapt_exporters.graph.passes.split_global_pooling import split_global_pooling
from edgeadapt_exporters.graph.program_capture import (
    capture_program,
    capture_program_with_replay,
    has_dynamic_batch,
)
from edgeadapt_runtime.bundle.schema import INPUT_NAME, SCORES_OUTPUT_NAME
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import summarize_error
from edgeadapt_runtime.utils.types import Uint8Array


@torch.no_grad()
def export_to_onnx(network: Any, example_images: Uint8Array, class_count: int) -> onnx.ModelProto:
    """Export a classifier with a dynamic batch size, and apply the graph passes.

    Args:
        network: A classifier on the CPU with the methods `forward_features` and
            `as_export_module`, as `edgeadapt.models.classifier.ImageClassifier` has.
        example_images: At least two RGB images, shape (N, H, W, 3). They fix the input size.
        class_count: The number of logits.

    Returns:
        The model, with the input `image` and the outputs `scores` and `statistics`.

    Raises:
        EdgeAdaptError: The network cannot be captured, or uses an operator that ONNX lacks.
    """
    images = torch.from_numpy(example_images)
    feature_count = network.forward_features(images[:1]).shape[1]
    try:
        with _suppress_exporter_output():
            model = _convert_module(network.as_export_module().eval(), images)
    except Exception as error:  # The user's code runs during the capture.
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
        raise EdgeAdaptError(
            f"The model cannot be exported to ONNX: {summarize_error(cause or error)}. "
            "Replace that operation."
        ) from error
    replace_placeholder(model, network)
    model.graph.inputs[0].name = INPUT_NAME
    model.graph.inputs[0].shape = ir.Shape(["batch", *example_images.shape[1:]])
    _apply_passes(model, feature_count)
    model.graph.outputs[0].name = SCORES_OUTPUT_NAME
    model.graph.outputs[0].shape = ir.Shape(["batch", class_count])
    _clear_metadata(model)
    model.ir_version = IR_VERSION
    model.producer_name = "edgeadapt"
    model.producer_version = None
    return finalize_model(model)


def _apply_passes(model: ir.Model, feature_count: int) -> None:
    """Rewrite `model` for serving."""
    common_passes.NameFixPass()(model)
    common_passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    common_passes.IdentityEliminationPass()(model)
    fold_padding(model.graph)
    fold_batchnorm(model.graph)
    add_missing_conv_biases(model.graph)
    split_global_pooling(model.graph)
    add_statistics_output(model.graph, feature_count)
    common_passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    common_passes.RemoveUnusedOpsetsPass()(model)


def _convert_module(module: nn.Module, example: Tensor) -> ir.Model:
    """Capture `module` and translate it, trying the faster way to do each step first."""
    try:
        program = capture_program(module, example)
    except Exception:  # Typically the code reads a tensor's values. If not, this fails again.
        program = capture_program_with_replay(module, example)
    with contextlib.suppress(UnsupportedProgramError):
        return translate_program(program)
    if not has_dynamic_batch(program):
        program = capture_program_with_replay(module, example)
    return _translate_with_onnxscript(program)


def _translate_with_onnxscript(program: ExportedProgram) -> ir.Model:
    import onnxscript.optimizer

    exported = torch.onnx.export(
        program, opset_version=OPSET_VERSION, optimize=False, verbose=False
    )
    assert exported is not None
    # Without a size limit, so that computed weights (as in NFNets) become initializers.
    onnxscript.optimizer.optimize(exported.model, input_size_limit=sys.maxsize)
    return exported.model


@contextlib.contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Discard warnings, logs and printed graphs. The parity check detects what they warn of."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled_level)


def _clear_metadata(model: ir.Model) -> None:
    """Remove all annotations: they hold paths of the user's code, and IR version 8 has none."""
    common_passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        node_outputs = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *node_outputs):
            value.metadata_props.clear()
            value.doc_string = None
