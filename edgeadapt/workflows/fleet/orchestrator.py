"""Find the cameras whose inputs changed, adapt them on Ray, and publish their bundles."""

import contextlib
import time
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from edgeadapt.config import ExportOptions, FitOptions, FleetConfig
from edgeadapt.option_schema import accept_options
from edgeadapt.workflows.fleet.cameras import (
    RECORDS_DIRECTORY,
    REPORT_FILE,
    Camera,
    find_camera_names,
)
from edgeadapt.workflows.fleet.file_transfer import FileContents, read_files, write_files
from edgeadapt.workflows.fleet.job_config import JobConfig, create_job_config
from edgeadapt.workflows.fleet.ray_cluster import connect_to_ray
from edgeadapt.workflows.fleet.results import CameraResult, FleetResult
from edgeadapt.workflows.fleet.server_config import read_configured_cameras, update_server_config
from edgeadapt.workflows.fleet.task_submission import run_camera_jobs
from edgeadapt.workflows.fleet.worker import CameraJob
from edgeadapt.workflows.input_paths import list_input_paths
from edgeadapt_exporters.bundle.transaction import replace_bundle_atomically
from edgeadapt_exporters.reporting.rendering import render_page
from edgeadapt_exporters.targets.publish import publish_bundle
from edgeadapt_exporters.utils.filesystem import check_output_outside_input, lock_path
from edgeadapt_runtime.errors import EdgeAdaptError


@accept_options(FleetConfig)
def fleet(config: FleetConfig) -> FleetResult:
    """Run `fit` and `export` for each camera under `root`, in parallel on Ray.

    The bundle of `root/CAMERA` is written to `out/CAMERA`, and a summary to `out/fleet.html`.
    `deploy` and `deepstream` receive a subdirectory for each camera, and `triton` a model.
    `deploy/server.toml` lists the cameras for `edgeadapt serve`. A camera is skipped if its images,
    the model, the options and the edgeadapt version are those of its existing bundle, so an
    interrupted run can be resumed by repeating the call.

    A camera that fails does not raise, and keeps any bundle that it had: check `failed` in the
    result. Adapting requires the `fleet` extra, which installs Ray.

    Returns:
        A `FleetResult` with a `CameraResult` for each camera, those that need review first.

    Raises:
        EdgeAdaptError: An option is invalid, `root` has no cameras, the model cannot be loaded, or
            Ray cannot be started or joined.

    Example:
        >>> result = edgeadapt.fleet("site", "my-model", out="bundles", deploy="deploy")
        >>> [camera.name for camera in result.cameras if camera.status == "failed"]
        []
    """
    start_time = time.perf_counter()
    output_directory = Path(config.out)
    camera_names = find_camera_names(Path(config.root))
    job_config = create_job_config(
        FitOptions.select_from(config), ExportOptions.select_from(config)
    )
    _check_output_locations(config)
    if config.deploy is not None:  # A malformed file is reported before any camera is adapted.
        read_configured_cameras(Path(config.deploy))
    results: list[CameraResult] = []
    with (
        lock_path(output_directory / RECORDS_DIRECTORY),
        # Closing the generator disconnects from Ray, also if `on_camera` raises.
        contextlib.closing(_update_cameras(camera_names, config, job_config)) as camera_results,
    ):
        for result in camera_results:
            results.append(result)
            if config.on_camera is not None and result.status != "unchanged":
                config.on_camera(result, len(results), len(camera_names))
        status_counts = Counter(result.status for result in results)
        fleet_result = FleetResult(
            cameras=sorted(results, key=_get_sort_key),
            done=status_counts["done"],
            unchanged=status_counts["unchanged"],
            failed=status_counts["failed"],
            report=output_directory / REPORT_FILE,
            seconds=time.perf_counter() - start_time,
        )
        context = {"result": fleet_result}
        render_page("edgeadapt.workflows.fleet", "fleet.html.jinja", context, fleet_result.report)
        if config.deploy is not None:
            update_server_config(Path(config.deploy), Path(config.root), camera_names)
    return fleet_result


def _check_output_locations(config: FleetConfig) -> None:
    """Reject an output inside `root`, which the next run would read as a camera."""
    root = Path(config.root)
    directories = {
        "out": config.out,
        "deploy": config.deploy,
        "triton": config.triton,
        "deepstream": config.deepstream,
    }
    for name, directory in directories.items():
        if directory is not None:
            check_output_outside_input(name, Path(directory), root)


def _update_cameras(
    camera_names: list[str], config: FleetConfig, job_config: JobConfig
) -> Generator[CameraResult, None, None]:
    """Yield the result of each camera once its bundle is current and published, or has failed."""
    changed_cameras: dict[str, Camera] = {}
    for name in camera_names:
        try:
            camera = Camera(
                Path(config.root, name),
                Path(config.out),
                job_config.key,
                use_unlabeled=config.method != "lccs",
            )
            previous_result = camera.read_previous_result()
            if previous_result is None:
                changed_cameras[name] = camera
            else:
                _publish_camera(camera, config)
                yield previous_result
        except (EdgeAdaptError, OSError) as error:
            yield CameraResult.from_error(name, error)
    if changed_cameras:  # Otherwise Ray is not imported.
        yield from _adapt_cameras(changed_cameras, config, job_config)


def _adapt_cameras(
    cameras: dict[str, Camera], config: FleetConfig, job_config: JobConfig
) -> Iterator[CameraResult]:
    read_failures: list[CameraResult] = []

    def iter_jobs(send_files: bool) -> Iterator[CameraJob]:
        for name, camera in cameras.items():
            try:
                camera.hash_contents()
                images = read_files(camera.files) if send_files else camera.directory.absolute()
                yield CameraJob(name, camera.subdirectory_names, images)
            except (EdgeAdaptError, OSError) as error:
                read_failures.append(CameraResult.from_error(name, error))

    with connect_to_ray(config.address) as connection:
        if not connection.is_private:
            job_config = job_config.embed_model_files()
        jobs = iter_jobs(send_files=not connection.is_private)
        for result, files in run_camera_jobs(connection.ray, jobs, job_config, config.threads):
            if result.status != "failed":
                result = _save_bundle(cameras[result.name], result, files, config)
            yield result
    yield from read_failures


def _save_bundle(
    camera: Camera, result: CameraResult, files: FileContents, config: FleetConfig
) -> CameraResult:
    """Write, record and publish a new bundle. Return `result` with its path, or a failure."""
    try:
        with replace_bundle_atomically(
            camera.bundle_directory, keep_previous=True, input_paths=list_input_paths(config)
        ) as staging_directory:
            write_files(files, staging_directory)
        camera.write_record(result)
        _publish_camera(camera, config)
    except (EdgeAdaptError, OSError) as error:
        return CameraResult.from_error(camera.name, error)
    return replace(result, bundle=camera.bundle_directory)


def _publish_camera(camera: Camera, config: FleetConfig) -> None:
    """Write the deployment outputs. This runs here because workers may not see the directories."""
    publish_bundle(
        camera.bundle_directory,
        deploy=None if config.deploy is None else Path(config.deploy, camera.name),
        triton=None if config.triton is None else Path(config.triton),
        deepstream=None if config.deepstream is None else Path(config.deepstream, camera.name),
        skip_unchanged=True,
    )


def _get_sort_key(result: CameraResult) -> tuple[bool, bool, bool, float, str]:
    """Order failures first, then degraded cameras, then those with warnings, then by accuracy."""
    accuracy = 1.0 if result.after is None else result.after
    has_failed = result.status == "failed"
    return not has_failed, not result.is_degraded, not result.warnings, accuracy, result.name
