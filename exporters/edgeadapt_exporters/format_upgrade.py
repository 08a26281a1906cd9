"""Rewrite a model file of bundle format 2, which stores a feature row for each support image."""

from dataclasses import replace

import onnx

from edgeadapt_exporters.bundle.model_file import write_model_file
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.validation.reference_statistics import measure_reference_statistics
from edgeadapt_exporters.variant_builder import VARIANT_RECIPES
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.monitoring.format2_reference import Format2Reference


def upgrade_variant(variant: Variant, samples: BundleSamples) -> Variant:
    """Replace the per-image rows in a variant's file, if it has any, with pooled aggregates.

    The graph is unchanged, so the variant's check and its TensorRT engine remain valid.

    Args:
        variant: A variant in a staging directory. Its file is replaced.
        samples: The bundle's stored images.

    Returns:
        The variant with its new checksum.
    """
    metadata = variant.verify()
    if not isinstance(metadata.reference_statistics, Format2Reference):
        return variant
    if recipe := VARIANT_RECIPES.get(variant.name):
        session = recipe.create_session(onnx.load(variant.path))
    else:
        session = OnnxRuntimeCpuEngine(variant.path.read_bytes())
    embedding_offset = metadata.reference_statistics.embedding_offset
    reference = measure_reference_statistics(session, samples, embedding_offset)
    metadata = replace(metadata, reference_statistics=reference)
    model = onnx.load(variant.path)
    variant.path.unlink()
    return replace(variant, checksum=write_model_file(model, metadata, variant.path))
