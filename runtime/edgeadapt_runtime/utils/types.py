"""Type aliases shared by all three packages."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Quoted, so that importing this module does not import numpy.typing.
Uint8Array: TypeAlias = "NDArray[np.uint8]"
Float32Array: TypeAlias = "NDArray[np.float32]"
Array: TypeAlias = "NDArray[Any]"

StrPath: TypeAlias = str | os.PathLike[str]

# The layouts that an array of pixels can have.
COLOR_FORMATS = ("rgb", "bgr", "rgba", "bgra", "gray", "nv12")
