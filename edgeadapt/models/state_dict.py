"""Map state dict keys to the keys that are stored in weight files.

PyTorch derives state dict keys from attribute names, so renaming an attribute would change the file
format. Each of edgeadapt's own modules therefore declares its stored names explicitly. The keys of
all other modules, such as the user's network, are stored as they are.
"""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

StateDict = dict[str, Tensor]


class StoredModule(nn.Module):
    """A module whose tensors are written to weight files.

    Attributes:
        STORED_NAMES: For each parameter, persistent buffer and stateful submodule, its attribute
            name and its name in files. The values are part of the file format and must not change.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]]


def get_stored_keys(module: nn.Module) -> dict[str, str]:
    """Return the stored key for each key of `module.state_dict()`.

    Raises:
        KeyError: If a `StoredModule` has state that its `STORED_NAMES` does not declare.
    """
    schemas = {
        path: submodule.STORED_NAMES
        for path, submodule in module.named_modules(remove_duplicate=False)
        if isinstance(submodule, StoredModule)
    }
    stored_keys = {}
    for key in module.state_dict():
        names = key.split(".")
        stored_names = []
        for depth, name in enumerate(names):
            schema = schemas.get(".".join(names[:depth]))
            stored_names.append(name if schema is None else schema[name])
        stored_keys[key] = ".".join(stored_names)
    return stored_keys


def get_stored_state(module: nn.Module) -> StateDict:
    """Return the module's state dict under its stored keys. The tensors are not copied."""
    stored_keys = get_stored_keys(module)
    return {stored_keys[key]: tensor for key, tensor in module.state_dict().items()}


def load_stored_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load `state`, which must have every key of `get_stored_state(module)`, into `module`."""
    # Updating the module's own state dict keeps the version metadata that some layers require.
    state_dict = module.state_dict()
    for key, stored_key in get_stored_keys(module).items():
        state_dict[key] = state[stored_key]
    module.load_state_dict(state_dict)


def clone_state_dict(module: nn.Module) -> StateDict:
    """Return a copy of the stored state, because safetensors rejects tensors that share memory."""
    return {key: tensor.contiguous().clone() for key, tensor in get_stored_state(module).items()}


def extract_by_prefix(prefix: str, state: Mapping[str, Tensor]) -> StateDict:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {
        key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)
    }
