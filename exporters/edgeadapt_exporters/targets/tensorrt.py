"""Add prebuilt TensorRT engines to a bundle, using the runtime's builder."""

from dataclasses import replace
from pathlib import Path

from edgeadapt_runtime.backends.tensorrt_builder import create_engine_record, import_tensorrt
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.bundle.schema import ENGINE_FILES
from edgeadapt_runtime.errors import BackendError
from edgeadapt_runtime.tools.engine_build import EngineBuild, build_variant_engines


def add_tensorrt_engines(
    variants: dict[str, Variant], output_directory: Path
) -> tuple[list[EngineBuild], str | None]:
    """Build and write an engine for each variant that TensorRT can run.

    Args:
        variants: The bundle's variants. Each one that gets an engine is replaced in place by a
            copy that records it.
        output_directory: Where to write the engine files.

    Returns:
        The outcome of each build and None, or an empty list and why TensorRT is unavailable.
    """
    try:
        import_tensorrt()
    except BackendError as error:
        return [], str(error)
    builds = []
    for name, build, plan in build_variant_engines(dict(variants)):
        builds.append(build)
        if plan is not None:
            (output_directory / ENGINE_FILES[name]).write_bytes(plan)
            variants[name] = replace(variants[name], engine=create_engine_record(plan))
    return builds, None
