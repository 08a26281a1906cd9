"""Write a bundle to its deployment targets, for `export` and `fleet`."""

from dataclasses import dataclass
from pathlib import Path

from edgeadapt_exporters.targets.deploy import check_deploy_target, write_deployment_copy
from edgeadapt_exporters.targets.triton import check_triton_target, write_triton_model
from edgeadapt_runtime.bundle.manifest import read_variants


@dataclass(frozen=True)
class PublishedPaths:
    """The output of `publish_bundle`. A field is None if its target was not requested.

    Attributes:
        triton: The model's directory in the Triton repository.
        deepstream: The nvinfer configuration file.
    """

    triton: Path | None
    deepstream: Path | None


def check_publish_targets(
    bundle_directory: Path, *, deploy: Path | None, triton: Path | None, deepstream: Path | None
) -> None:
    """Validate the targets of `publish_bundle`, without writing anything.

    Raises:
        EdgeAdaptError: A target cannot represent the model, or has content that cannot be replaced.
    """
    fp32_variant = read_variants(bundle_directory)["fp32"]
    if deploy is not None:
        check_deploy_target(deploy, bundle_directory)
    if triton is not None:
        check_triton_target(fp32_variant, triton)
    if deepstream is not None:
        from edgeadapt_exporters.targets.deepstream import check_deepstream_target

        check_deepstream_target(fp32_variant, deepstream)


def publish_bundle(
    bundle_directory: Path,
    *,
    deploy: Path | None = None,
    triton: Path | None = None,
    deepstream: Path | None = None,
    skip_unchanged: bool = False,
) -> PublishedPaths:
    """Write a bundle to each of the given targets.

    Triton is written last, because a running server may serve a new version immediately.

    Args:
        bundle_directory: The bundle to publish.
        deploy: Directory for a copy without `private/`.
        triton: Triton model repository. The model is named after `bundle_directory`.
        deepstream: Directory for DeepStream's model, labels and configuration.
        skip_unchanged: Do not copy to `deploy` if it already is a complete copy of the bundle.

    Returns:
        The paths written for Triton and DeepStream.

    Raises:
        EdgeAdaptError: A target cannot represent the model, or has content that cannot be replaced.
    """
    triton_directory = None
    deepstream_config = None
    if deploy is not None:
        write_deployment_copy(bundle_directory, deploy, skip_unchanged=skip_unchanged)
    if deepstream is not None:
        # Imported on use: only this target needs onnx, which would slow down an unchanged fleet.
        from edgeadapt_exporters.targets.deepstream import write_deepstream_model

        fp32_variant = read_variants(bundle_directory)["fp32"]
        deepstream_config = write_deepstream_model(fp32_variant, deepstream)
    if triton is not None:
        triton_directory = write_triton_model(read_variants(bundle_directory)["fp32"], triton)
    return PublishedPaths(triton_directory, deepstream_config)
