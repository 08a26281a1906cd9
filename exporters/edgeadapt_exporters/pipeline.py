"""`export`: add lower-precision variants to a bundle, and publish it to deployment targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgeadapt_exporters.bundle.layout import PRIVATE_FILES, REPORT_HTML_FILE, list_user_files
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.bundle.transaction import replace_bundle_atomically
from edgeadapt_exporters.format_upgrade import upgrade_variant
from edgeadapt_exporters.reporting.report import write_report
from edgeadapt_exporters.targets.publish import check_publish_targets, publish_bundle
from edgeadapt_exporters.targets.tensorrt import add_tensorrt_engines
from edgeadapt_exporters.utils.filesystem import copy_files
from edgeadapt_exporters.validation.accuracy_cost import AccuracyCost, get_accuracy_cost
from edgeadapt_exporters.validation.parity import check_parity, get_recorded_difference
from edgeadapt_exporters.variant_builder import GateAttempt, VariantBuilder
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.bundle.manifest import Variant, read_variants, write_manifest
from edgeadapt_runtime.bundle.schema import (
    DEFAULT_BUNDLE,
    ENGINE_FILES,
    MODEL_FILES,
    PRECISIONS,
    get_precision,
)
from edgeadapt_runtime.errors import BundleError, EdgeAdaptError, check_choice, format_option
from edgeadapt_runtime.tools.engine_build import EngineBuild
from edgeadapt_runtime.utils.types import StrPath


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes:
        bundle: The bundle directory.
        variants: The file size in bytes of each variant now in the bundle, by name.
        backend: The backend that the runtime selects on this machine.
        selected_precision: The precision that the runtime selects on this machine.
        largest_difference: Maximum absolute difference between the probabilities of the fp32
            model and of PyTorch.
        attempts: Each candidate that this call evaluated in the accuracy gate, in order.
        costs: The accuracy cost of each lower-precision variant, by name.
        report: The updated HTML report, or None if the bundle predates reports.
        engines: The outcome of each TensorRT engine build.
        engine_skip_reason: Why TensorRT is unavailable, if `trt` was set and it is.
        deployed: The directory of the serving-only copy, if `deploy` was given.
        deployed_user_files: Names of the user's own files in that directory.
        triton: The model's directory in the Triton repository, if `triton` was given.
        deepstream: The nvinfer configuration file, if `deepstream` was given.
    """

    bundle: Path
    variants: dict[str, int]
    backend: str
    selected_precision: str
    largest_difference: float
    attempts: list[GateAttempt]
    costs: dict[str, AccuracyCost]
    report: Path | None
    engines: list[EngineBuild]
    engine_skip_reason: str | None
    deployed: Path | None
    deployed_user_files: list[str]
    triton: Path | None
    deepstream: Path | None


def export(
    bundle: StrPath = DEFAULT_BUNDLE,
    *,
    precision: str = "auto",
    trt: bool = False,
    deploy: StrPath | None = None,
    triton: StrPath | None = None,
    deepstream: StrPath | None = None,
) -> ExportResult:
    """Add int8 and fp16 variants to a bundle, and package it for deployment.

    The fp32 model is first checked against the PyTorch probabilities that `fit` stored. Each
    requested variant is then calibrated on the bundle's images and added only if it passes the
    accuracy gate, which compares it with fp32 on augmented support images and on any unlabelled
    frames. A variant that fails is retried with more of its leading convolutions in fp32.

    Intact variants from an earlier export are reused. The bundle is replaced atomically, so a
    failure leaves it unchanged, and files that you added to it are kept. `triton` and
    `deepstream` are validated first, and written only after the bundle. PyTorch is not imported.

    Args:
        bundle: The directory that `fit` wrote. A deployed copy cannot be exported again.
        precision: `"auto"` adds int8 for CPUs if it passes the gate, and keeps the existing
            variants. `"int8"`, `"fp16"` or `"fp32"` leaves only that precision and fp32 in the
            bundle, and raises an error if it fails the gate.
        trt: Also add the fp16 and int8 graphs for TensorRT, as far as `precision` allows, and
            build their engines and the fp32 engine if TensorRT is installed. An engine runs only
            on the same GPU model and TensorRT version; other devices build their own.
        deploy: Directory in which to write a serving-only copy of the bundle. The copy omits
            `private/`, so it contains none of your images or paths. It adds the labels, the
            preprocessing and a test image, for other languages. A copy that it replaces is kept
            as `NAME.previous`, which repeating the export does not overwrite.
        triton: Triton model repository to which the fp32 model is added, under the name of the
            bundle directory. A changed model becomes the next version.
        deepstream: Directory in which to write an fp32 model, a label file and `config_infer.txt`
            for DeepStream's nvinfer. The bundle must use `resize="squash"` and no crop.

    Returns:
        An `ExportResult` with the size of each variant, the results of the gate, the backend and
        precision that the runtime selects on this machine, and the paths that were written.

    Raises:
        BundleError: `bundle` is missing, damaged, or has no `private/` directory.
        EdgeAdaptError: An option is invalid, the fp32 model differs from PyTorch, the requested
            `precision` fails the gate, another command is writing the bundle, or an output
            directory has content that cannot be replaced.

    Example:
        ```python
        import edgeadapt

        result = edgeadapt.export("adapted", deploy="deploy")
        for name, cost in result.costs.items():
            print(name, cost.summary)
        ```
    """
    check_choice("precision", precision, PRECISIONS)
    bundle_directory = Path(bundle)
    if "fp32" not in read_variants(bundle_directory) or not bundle_directory.is_dir():
        raise BundleError(
            f"{bundle_directory} is a model file. Export needs the directory that `fit` wrote."
        )
    deploy_directory = _convert_to_path(deploy)
    triton_repository = _convert_to_path(triton)
    deepstream_directory = _convert_to_path(deepstream)
    check_publish_targets(
        bundle_directory,
        deploy=deploy_directory,
        triton=triton_repository,
        deepstream=deepstream_directory,
    )
    with replace_bundle_atomically(bundle_directory, keep_previous=False) as staging_directory:
        variants, attempts, largest_difference = _stage_variants(
            bundle_directory, staging_directory, precision, trt
        )
        engines, engine_skip_reason = (
            add_tensorrt_engines(variants, staging_directory) if trt else ([], None)
        )
        copy_files(bundle_directory, staging_directory, PRIVATE_FILES)
        write_manifest(staging_directory, variants)
        has_report = write_report(staging_directory, exported=True)
        # Inside the transaction, so that a failed deployment leaves the bundle unchanged.
        publish_bundle(staging_directory, deploy=deploy_directory)
    user_files = [] if deploy_directory is None else list_user_files(deploy_directory)
    costs = {name: get_accuracy_cost(variant) for name, variant in variants.items()}
    # Loading benchmarks the backends and caches the choice, so the application starts faster.
    with Classifier(bundle_directory, allow_build=False) as classifier:
        backend = classifier.backend
        selected_precision = classifier.precision
    # Last, so that a failed export never leaves a new model in a server's directory.
    published = publish_bundle(
        bundle_directory, triton=triton_repository, deepstream=deepstream_directory
    )
    return ExportResult(
        bundle=bundle_directory,
        variants={name: (bundle_directory / MODEL_FILES[name]).stat().st_size for name in variants},
        backend=backend,
        selected_precision=selected_precision,
        largest_difference=largest_difference,
        attempts=attempts,
        costs={name: cost for name, cost in costs.items() if cost is not None},
        report=bundle_directory / REPORT_HTML_FILE if has_report else None,
        engines=engines,
        engine_skip_reason=engine_skip_reason,
        deployed=deploy_directory,
        deployed_user_files=[path.name for path in user_files],
        triton=published.triton,
        deepstream=published.deepstream,
    )


def _convert_to_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _stage_variants(
    bundle_directory: Path, staging_directory: Path, precision: str, trt: bool
) -> tuple[dict[str, Variant], list[GateAttempt], float]:
    """Check parity, and copy or build each requested variant in `staging_directory`.

    The builder's sessions are released on return, before TensorRT needs the memory.

    Returns:
        The staged variants, the gate's attempts, and the fp32 model's difference from PyTorch.
    """
    existing_variants = read_variants(bundle_directory)
    samples = BundleSamples.read(bundle_directory)
    builder = VariantBuilder(existing_variants["fp32"], samples)
    recorded_difference = get_recorded_difference(existing_variants["fp32"])
    largest_difference = check_parity(builder.fp32_session, samples, lambda: recorded_difference)
    copies = _copy_reusable_variants(existing_variants, precision, staging_directory)
    variants = {name: upgrade_variant(variant, samples) for name, variant in copies.items()}
    for name in _list_requested_variants(precision, trt):
        if variant := variants.get(name) or builder.build(name, staging_directory):
            variants[name] = variant
    if precision not in ("auto", *map(get_precision, variants)):
        raise EdgeAdaptError(_format_gate_failure(precision, builder.attempts))
    return variants, builder.attempts, largest_difference


def _list_requested_variants(precision: str, trt: bool) -> list[str]:
    names = ["int8", "fp16", "int8-trt"] if trt or precision == "fp16" else ["int8"]
    return [name for name in names if precision in ("auto", get_precision(name))]


def _copy_reusable_variants(
    variants: Mapping[str, Variant], precision: str, staging_directory: Path
) -> dict[str, Variant]:
    """Copy fp32 and the variants of `precision`. Damaged ones are skipped, so they are rebuilt."""
    copies = {}
    for name, variant in variants.items():
        if name == "fp32" or precision in ("auto", get_precision(name)):
            try:
                variant.verify()
            except BundleError:
                continue
            engine_files = [ENGINE_FILES[name]] if variant.engine else []
            copy_files(variant.path.parent, staging_directory, [variant.path.name, *engine_files])
            copies[name] = replace(variant, path=staging_directory / variant.path.name)
    return copies


def _format_gate_failure(precision: str, attempts: Sequence[GateAttempt]) -> str:
    advice = f"Use {format_option('precision', 'auto')} to keep fp32."
    if not attempts:
        return f"The model has no convolution to convert to {precision}. {advice}"
    best = min(
        (attempt.deciding_gate for attempt in attempts),
        key=lambda result: result.mean_total_variation,
    )
    return (
        f"{precision} fails the accuracy gate: the best candidate changes {best.flip_rate:.1%} of "
        f"labels ({best.class_flip_rate:.1%} in the worst class), with a mean total variation "
        f"distance of {best.mean_total_variation:.1%}. {advice}"
    )
