"""Read the state dicts in a checkpoint file without executing any code from it."""

import contextlib
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from edgeadapt.data.class_names import CLASS_NAME_KEYS, convert_to_class_names
from edgeadapt.models.state_dict import StateDict
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import summarize_error

_MAX_NESTING_DEPTH = 4
_MAX_LFS_POINTER_BYTES = 1024
# Training scripts save their settings next to the weights. Objects from these packages are
# unpickled as inert stubs, so that their code never runs.
_STUBBED_PACKAGES = {
    "argparse",
    "collections",
    "datetime",
    "lightning",
    "lightning_fabric",
    "numpy",
    "omegaconf",
    "pathlib",
    "pytorch_lightning",
    "types",
    "typing",
}


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a weights file.

    Attributes:
        state_dicts: Each state dict, by its dotted path in the file. The top level's path is "".
        labels: The class names that the training script saved, if any.
    """

    state_dicts: dict[str, StateDict]
    labels: list[str] = field(default_factory=list)


class _Stub:
    """Accepts and discards whatever the unpickler passes."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors file, or a `torch.save` file with `weights_only=True`.

    Returns:
        Every state dict in the file, on the CPU. Optimizer states are skipped.

    Raises:
        EdgeAdaptError: If the file is missing, corrupt or unsafe, or has no state dict.
    """
    if not path.is_file():
        raise EdgeAdaptError(f"The weights file {path} does not exist. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            return Checkpoint({"": safetensors.torch.load_file(path)})
        with torch.serialization.safe_globals(_get_safe_global_stubs(path)):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if path.stat().st_size < _MAX_LFS_POINTER_BYTES and b"git-lfs" in path.read_bytes():
            raise EdgeAdaptError(f"{path} is only a Git LFS pointer. Run: git lfs pull") from error
        raise EdgeAdaptError(
            f"{path} is not a plain weights file, and loading it could run code. If you trust it, "
            "load it yourself and save only the tensors: torch.save(model.state_dict())."
        ) from error
    except Exception as error:  # Each format raises its own exception types.
        raise EdgeAdaptError(
            f"Cannot read the weights in {path}: {summarize_error(error)}. "
            "Copy or save the file again."
        ) from error
    mappings = dict(_iter_mappings(content, ()))
    state_dicts = {
        key_path: state
        for key_path, mapping in mappings.items()
        if (state := {str(key): item for key, item in mapping.items() if isinstance(item, Tensor)})
    }
    if state_dicts:
        return Checkpoint(state_dicts, _find_class_names(mappings.values()))
    raise EdgeAdaptError(
        f"{path} contains no state dict. Save it with torch.save(model.state_dict())."
    )


def _get_safe_global_stubs(path: Path) -> list[Any]:
    """Return a (stub class, global name) pair for each global from `_STUBBED_PACKAGES`."""
    if not zipfile.is_zipfile(path):  # PyTorch cannot list the globals of its legacy format.
        return []
    return [
        # Each name gets its own class, because PyTorch registers one name per class.
        (OrderedDict if name.lower().endswith("dict") else type("Stub", (_Stub,), {}), name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if name.partition(".")[0] in _STUBBED_PACKAGES
    ]


def _iter_mappings(
    content: object, key_path: tuple[str, ...]
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yield every nested mapping with its dotted path."""
    if not isinstance(content, Mapping) or len(key_path) > _MAX_NESTING_DEPTH:
        return
    if "param_groups" in content:  # An optimizer's state.
        return
    yield ".".join(key_path), content
    for key, value in content.items():
        yield from _iter_mappings(value, (*key_path, str(key)))


def _find_class_names(mappings: Collection[Mapping[Any, Any]]) -> list[str]:
    """Return the first valid class list under one of `CLASS_NAME_KEYS`, or an empty list."""
    for key in CLASS_NAME_KEYS:
        for mapping in mappings:
            value = mapping.get(key)
            if isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
                continue  # Such as the targets of a validation set, under "labels".
            with contextlib.suppress(ValueError):
                if names := convert_to_class_names(value):
                    return names
    return []
