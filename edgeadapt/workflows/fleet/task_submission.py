"""Submit one Ray task per camera, and collect the results. Ray schedules and retries the tasks."""

from collections.abc import Iterable, Iterator
from typing import Any

from edgeadapt.workflows.fleet import worker
from edgeadapt.workflows.fleet.file_transfer import FileContents
from edgeadapt.workflows.fleet.job_config import JobConfig
from edgeadapt.workflows.fleet.results import CameraResult
from edgeadapt_runtime.errors import EdgeAdaptError, InvalidOptionError
from edgeadapt_runtime.utils.text import summarize_error

# Reserved for each task, so that a node with many cores does not run out of memory.
TASK_MEMORY_BYTES = 2 << 30
MAX_RETRIES = 3
# Tasks submitted beyond the cluster's capacity, so that no worker waits for the next one.
QUEUED_TASK_COUNT = 2


def run_camera_jobs(
    ray: Any, jobs: Iterable[worker.CameraJob], job_config: JobConfig, thread_count: int
) -> Iterator[tuple[CameraResult, FileContents]]:
    """Run `worker.adapt_camera` for each job.

    Args:
        ray: The initialized `ray` module.
        jobs: The cameras. They are consumed only as capacity becomes free, which bounds memory.
        job_config: The model and the options.
        thread_count: The number of CPU cores for each task.

    Yields:
        Each camera's result and bundle files, in order of completion.

    Raises:
        EdgeAdaptError: The workers cannot load the model, or no node has `thread_count` cores.
    """
    resources = _get_task_resources(ray, thread_count, job_config.fit_options.device)
    # max_calls=0 keeps the worker and its model cache. By default, Ray exits a worker after each
    # task that uses a GPU.
    task_options = {"max_retries": MAX_RETRIES, "max_calls": 0, **resources}
    check_task = ray.remote(**task_options)(worker.check_model)
    adapt_task = ray.remote(**task_options)(worker.adapt_camera)
    config_reference = ray.put(job_config)
    pending_jobs = iter(jobs)
    names_by_reference: dict[Any, str] = {}

    def submit_pending_jobs() -> None:
        capacity = int(ray.cluster_resources().get("CPU", 0) // thread_count) + QUEUED_TASK_COUNT
        while len(names_by_reference) < capacity and (job := next(pending_jobs, None)):
            names_by_reference[adapt_task.remote(job, config_reference, thread_count)] = job.name

    check_reference = check_task.remote(config_reference, thread_count)
    submit_pending_jobs()
    _wait_for_model_check(ray, check_reference)
    while names_by_reference:
        (reference,), _ = ray.wait(list(names_by_reference))
        name = names_by_reference.pop(reference)
        try:
            yield ray.get(reference)
        except ray.exceptions.RayError as error:
            yield CameraResult(name, "failed", error=f"{_format_task_error(error)}."), {}
        submit_pending_jobs()


def _wait_for_model_check(ray: Any, check_reference: Any) -> None:
    try:
        error_message = ray.get(check_reference)
    except ray.exceptions.RayError as error:
        raise EdgeAdaptError(
            f"A Ray worker failed: {_format_task_error(error)}. "
            "Install the same version of edgeadapt on every node."
        ) from error
    if error_message:
        raise EdgeAdaptError(error_message)


def _get_task_resources(ray: Any, thread_count: int, device: str | None) -> dict[str, int]:
    """Return a resource request that a node can meet. Ray would queue any other indefinitely."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpu_count = int(device != "cpu" and any(node.get("GPU") for node in nodes))
    eligible_nodes = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpu_count]
    max_core_count = int(max((node["CPU"] for node in eligible_nodes), default=thread_count))
    if thread_count > max_core_count:
        raise InvalidOptionError(
            "threads", thread_count, f"must be at most {max_core_count}, the most cores of any node"
        )
    memory = min([TASK_MEMORY_BYTES, *(int(node.get("memory", 0)) for node in eligible_nodes)])
    return {"num_cpus": thread_count, "num_gpus": gpu_count, "memory": memory}


def _format_task_error(error: Exception) -> str:
    """Describe the exception that the task raised, or else Ray's own error."""
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: {summarize_error(cause)}"
