"""Keep an engine usable in the child of `os.fork()`, as under gunicorn's `--preload`."""

from __future__ import annotations

import ctypes

from edgeadapt_runtime.backends.base import Engine, infer_in_batches
from edgeadapt_runtime.backends.selection import LoadedCandidate
from edgeadapt_runtime.errors import BackendError, BundleError
from edgeadapt_runtime.utils.fork import ForkBarrier, ForkSafeLock, register_for_fork
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

_FORK_BARRIER = ForkBarrier()


class ForkSafeEngine:
    """An `Engine` that loads its model again on first use in a forked child.

    The child inherits an engine without its worker threads. That engine can still run one image at
    a time on the calling thread, but its destructor would wait for those threads forever.
    """

    def __init__(self, loaded: LoadedCandidate) -> None:
        self._candidate = loaded.candidate
        self._threads = loaded.config.threads
        self._engine: Engine | None = loaded.engine
        self._inherited_engine = loaded.engine
        self._load_lock = ForkSafeLock()
        register_for_fork(self)

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        """See `Engine.infer`."""
        engine = self._engine or self._load_engine()
        with _FORK_BARRIER.delay_fork():
            return engine.infer(images)

    def close(self) -> None:
        """Release the engine that this process loaded, if any."""
        if self._engine is not None:
            self._engine.close()

    def reset_after_fork(self) -> None:
        """See `ForkAware.reset_after_fork`."""
        if self._engine is not None:
            # This reference is never released, so the destructor does not run, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
            self._inherited_engine = self._engine
        self._engine = None

    def _load_engine(self) -> Engine:
        if self._candidate.backend.needs_gpu:
            raise BackendError(
                f"The {self._candidate.backend.name} backend was loaded before os.fork(), and a "
                "child process cannot use its parent's CUDA context. Create the Classifier after "
                "the fork."
            )
        with self._load_lock:
            if self._engine is None:
                try:
                    self._engine = self._candidate.load(self._threads).engine
                except (BundleError, OSError):  # The model file has been replaced or deleted.
                    self._engine = _InheritedEngine(self._inherited_engine)
            return self._engine


class _InheritedEngine:
    """Runs a parent's engine with batch size 1, which needs no worker thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        return infer_in_batches(self._engine.infer, images, 1)

    def close(self) -> None:
        """Do nothing: the engine's memory is shared with the parent."""
