"""The pixel operations that preprocessing is built from, in OpenCV or in NumPy.

OpenCV is several times faster, and takes more disk space than the rest of a minimal install. Both
modules have the same functions, and `tests/runtime/test_kernels.py` compares their results.
"""

import functools
import importlib.util
import threading
from typing import Any

# `find_spec("cv2")` raises while another thread is importing it, as a decoding pool's threads do.
_IMPORT_LOCK = threading.Lock()


@functools.cache
def import_kernels() -> Any:
    """Return `opencv_kernels` if OpenCV is installed, and otherwise `numpy_kernels`.

    Raises:
        MissingDependencyError: OpenCV is installed, but cannot be imported.
    """
    with _IMPORT_LOCK:
        library = "opencv" if importlib.util.find_spec("cv2") else "numpy"
        return importlib.import_module(f"{__name__}.{library}_kernels")
