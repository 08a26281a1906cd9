"""Build a TensorRT plan (a serialized engine), or find one that was built for this machine."""

import functools
import hashlib
import importlib
import importlib.util
import platform
from typing import Any

from edgeadapt_runtime.backends import cache
from edgeadapt_runtime.backends.base import EngineConfig
from edgeadapt_runtime.backends.registry import TENSORRT_MODULES
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.bundle.schema import ENGINE_FILES, INPUT_NAME
from edgeadapt_runtime.errors import BackendError
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.text import summarize_error

MAX_BATCH_SIZE = 16
_MIN_MAJOR_VERSION = 10


@functools.cache
def import_tensorrt() -> Any:
    """Import TensorRT if there is a GPU, and otherwise TensorRT-RTX, which builds without one.

    Raises:
        BackendError: Neither is usable on this machine.
    """
    module_names = [name for name in TENSORRT_MODULES if importlib.util.find_spec(name)]
    if not module_names:
        raise BackendError("TensorRT is not installed")
    if not hardware.get_gpu_description():
        module_names = [name for name in module_names if name == "tensorrt_rtx"]
    if not module_names:
        raise BackendError("TensorRT needs an NVIDIA GPU with a working driver, and there is none")
    module_name = module_names[0]
    try:
        trt = importlib.import_module(module_name)
    except (ImportError, OSError) as error:
        raise BackendError(f"{module_name} cannot be imported: {summarize_error(error)}") from error
    if module_name == "tensorrt" and int(trt.__version__.partition(".")[0]) < _MIN_MAJOR_VERSION:
        raise BackendError(
            f"TensorRT {trt.__version__} is installed, and {_MIN_MAJOR_VERSION} or later is needed"
        )
    return trt


@functools.cache
def get_tensorrt_logger(trt: Any) -> Any:
    """Return the process's one `ILogger`, which must outlive every TensorRT object.

    Its `last_error` attribute holds the first line of TensorRT's most recent error.
    """

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "TensorRT logged no error"

        def log(self, severity: Any, message: str) -> None:
            logger.debug("TensorRT: %s", message)
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                self.last_error = message.strip().partition("\n")[0]

    return Logger()


def create_engine_record(plan: bytes) -> dict[str, Any]:
    """Return the manifest's `engine` entry for a plan that was built on this machine."""
    return {"built_for": _get_build_target(), "sha256": hashlib.sha256(plan).hexdigest()}


def get_or_build_plan(config: EngineConfig, rejected_plan: bytes | None = None) -> bytes:
    """Return the cached plan, else the bundle's if it matches this machine, else a new one.

    Args:
        config: The model, and whether building is allowed.
        rejected_plan: A plan that TensorRT failed to deserialize. It is not reused.

    Raises:
        BackendError: The build failed, or is needed and `config.allow_build` is false.
    """
    variant = config.variant
    cache_path = cache.get_entry_path(
        "tensorrt", variant.checksum, _get_build_target(), MAX_BATCH_SIZE
    )
    plan = cache.read_entry(cache_path) or _read_bundled_plan(variant)
    if plan is not None and plan != rejected_plan:
        return plan
    if not config.allow_build:
        raise BackendError(
            "there is no engine for this machine, and building is disabled "
            "(run `edgeadapt-runtime build` first)"
        )

    def build_from_file() -> bytes:
        precision = config.metadata.precision
        logger.warning("Building the TensorRT %s engine. This can take minutes.", precision)
        onnx_bytes = variant.path.read_bytes()
        variant.check_stored_checksum()
        return build_plan(onnx_bytes, config.image_shape)

    return cache.get_or_build(cache_path, build_from_file, rejected_plan)


def build_plan(onnx_bytes: bytes, image_shape: tuple[int, int, int]) -> bytes:
    """Build a plan for batch sizes from 1 to MAX_BATCH_SIZE.

    The network is strongly typed, so the ONNX graph sets the precision of every layer, in the same
    way on TensorRT 10, TensorRT 11 and TensorRT-RTX.

    Args:
        onnx_bytes: A serialized ONNX model.
        image_shape: (height, width, 3).

    Raises:
        BackendError: TensorRT cannot parse or build the model.
    """
    trt = import_tensorrt()
    trt_logger = get_tensorrt_logger(trt)
    builder = trt.Builder(trt_logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, trt_logger)
    if not parser.parse(onnx_bytes):
        raise BackendError(f"TensorRT cannot parse the graph: {parser.get_error(0).desc()}")
    builder_config = builder.create_builder_config()
    builder_config.clear_flag(trt.BuilderFlag.TF32)  # TF32 rounds float32 to a 10-bit mantissa.
    profile = builder.create_optimization_profile()
    # Optimized for batch size 1, because a camera delivers one frame at a time.
    min_shape = (1, *image_shape)
    max_shape = (MAX_BATCH_SIZE, *image_shape)
    profile.set_shape(INPUT_NAME, min_shape, min_shape, max_shape)
    builder_config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, builder_config)
    if plan is None:
        raise BackendError(f"TensorRT cannot build the engine: {trt_logger.last_error}")
    return bytes(plan)


def _get_build_target() -> dict[str, str | None]:
    """Return everything that a plan is specific to. The keys are stored in the manifest."""
    trt = import_tensorrt()
    return {
        "library": f"{trt.__name__} {trt.__version__}",
        "gpu": hardware.get_gpu_fingerprint(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _read_bundled_plan(variant: Variant) -> bytes | None:
    path = variant.path.with_name(ENGINE_FILES[variant.name])
    if variant.engine is None or not path.is_file():
        return None
    plan = path.read_bytes()
    record = create_engine_record(plan)
    # Releases up to 0.3.0 recorded the GPU without its SM count.
    legacy_target = _get_build_target() | {"gpu": hardware.get_gpu_description()}
    return plan if variant.engine in (record, record | {"built_for": legacy_target}) else None
