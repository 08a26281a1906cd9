"""The `openvino` backend: OpenVINO on the CPU."""

import functools
import io
import threading
from typing import Any

import numpy as np

from edgeadapt_runtime.backends import cache
from edgeadapt_runtime.backends.base import EngineConfig, infer_in_batches, resolve_thread_count
from edgeadapt_runtime.bundle.schema import get_precision
from edgeadapt_runtime.errors import BackendError, BundleError
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.imports import import_openvino
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

# A smaller batch does not repay the time and memory of loading a second copy of the model.
_MIN_THROUGHPUT_BATCH_SIZE = 16
_MAX_PARALLEL_REQUESTS = 8
# One request of throughput mode takes about this many pixels. On one small image, starting a layer
# and reading its weights take longer than its arithmetic.
_PIXELS_PER_REQUEST = 40_000
_MAX_IMAGES_PER_REQUEST = 8


class OpenVinoEngine:
    """An `Engine` compiled for static batch sizes, which are faster than a dynamic shape.

    A large batch runs in throughput mode, with separate images on each core. That is faster than
    splitting each image across the cores.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._properties = {
            "PERFORMANCE_HINT": "LATENCY",
            # The default is bfloat16 or float16 wherever the CPU supports it.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": resolve_thread_count(config.threads),
            "ENABLE_CPU_PINNING": False,  # Two processes would pin themselves to the same cores.
        }
        height, width, _ = config.image_shape
        request_size = min(max(1, _PIXELS_PER_REQUEST // (height * width)), _MAX_IMAGES_PER_REQUEST)
        self._request_size = request_size
        self._min_parallel_count = max(request_size, _MIN_THROUGHPUT_BATCH_SIZE // request_size)
        compiled_model = self._load_model(1, {})
        self._request = compiled_model.create_infer_request()
        self._input_buffer = self._request.get_input_tensor().data
        self._output_buffers = [self._request.get_tensor(name).data for name in config.output_sizes]
        self._request_lock = threading.Lock()
        self._queue_lock = threading.Lock()

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        """See `Engine.infer`."""
        if len(images) >= self._min_parallel_count:
            with self._queue_lock:
                if self._throughput_queue is not None:
                    return self._infer_parallel(self._throughput_queue, images)
        return infer_in_batches(self._infer_single, images, 1)

    def close(self) -> None:
        """Release both copies of the model."""
        with self._queue_lock, self._request_lock:
            self._output_buffers = []
            self._request = None
            self._input_buffer = None
            self._throughput_queue = None

    def _infer_single(self, image: Uint8Array) -> list[Float32Array]:
        with self._request_lock:
            np.copyto(self._input_buffer, image)
            self._request.infer(share_outputs=True)
            return [buffer.copy() for buffer in self._output_buffers]

    def _infer_parallel(self, queue: Any, images: Uint8Array) -> list[Float32Array]:
        image_count = len(images)
        request_size = self._request_size
        if padding := -image_count % request_size:
            images = np.concatenate([images, images[-1:].repeat(padding, 0)])
        sizes = self._config.output_sizes
        outputs = {name: np.empty((len(images), size), np.float32) for name, size in sizes.items()}
        for start in range(0, len(images), request_size):
            rows = slice(start, start + request_size)
            queue.start_async([images[rows]], (outputs, rows))
        queue.wait_all()
        return [output[:image_count] for output in outputs.values()]

    @functools.cached_property
    def _throughput_queue(self) -> Any:
        """None if it cannot be compiled, as when the model file has been replaced since loading."""
        config = self._config
        properties = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "PERFORMANCE_HINT_NUM_REQUESTS": _MAX_PARALLEL_REQUESTS,
        }
        try:
            compiled_model = self._load_model(self._request_size, properties)
            request_count = compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
            queue = import_openvino().AsyncInferQueue(compiled_model, 2 * request_count)
            queue.set_callback(_store_outputs)
            config.metadata.self_check.run(
                functools.partial(self._infer_parallel, queue),
                *config.image_shape[:2],
                get_precision(config.variant.name),
            )
        except (BackendError, BundleError, OSError) as error:
            logger.warning("OpenVINO runs batches one image at a time, which is slower: %s", error)
            return None
        return queue

    def _load_model(self, batch_size: int, extra_properties: dict[str, Any]) -> Any:
        """Return the compiled model, from the cache if it is there."""
        openvino = import_openvino()

        def compile_blob() -> bytes:
            from edgeadapt_runtime.backends.openvino_compiler import compile_in_subprocess

            return compile_in_subprocess(self._config, batch_size, self._properties)

        cache_path = cache.get_entry_path(
            "openvino",
            self._config.variant.checksum,
            openvino.__version__,
            hardware.get_cpu_description(),
            self._properties,
            batch_size,
        )
        blob = io.BytesIO(cache.get_or_build(cache_path, compile_blob))
        return openvino.Core().import_model(blob, "CPU", self._properties | extra_properties)


create_engine = OpenVinoEngine


def _store_outputs(request: Any, destination: tuple[dict[str, Float32Array], slice]) -> None:
    outputs, rows = destination
    for name, output in outputs.items():
        output[rows] = request.get_tensor(name).data
