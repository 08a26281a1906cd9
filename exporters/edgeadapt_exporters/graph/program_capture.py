"""Capture a module as a `torch.export` program with a dynamic batch size."""

import copy
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.overrides import TorchFunctionMode

# Functions that turn a tensor into a Python value.
_VALUE_READERS = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__len__),
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__),
    *(Tensor.equal, Tensor.allclose, Tensor.is_nonzero, Tensor.__contains__, Tensor.__repr__),
    *(torch.equal, torch.allclose, torch.is_nonzero),
}


def capture_program(module: nn.Module, example: Tensor) -> ExportedProgram:
    """Capture `module`, keeping the batch size dynamic unless its code depends on the value.

    Args:
        module: A module with one input. It is not modified.
        example: An input with a batch size of at least 2.
    """
    # Modules that cache tensors during `forward` would be left holding fake ones.
    return _export_program(copy.deepcopy(module), example)


def capture_program_with_replay(module: nn.Module, example: Tensor) -> ExportedProgram:
    """Capture the path that `module` takes on `example`, as a tracer would.

    `torch.export` runs on tensors without data, so it fails on `if tensor.isnan().any()` or
    `float(self.temperature)`, and `len(tensor)` fixes the batch size. Here each such value is
    recorded in an ordinary forward pass and replayed as a constant. The parity check then shows
    whether the result holds for other inputs.
    """
    recorder = _ValueReplay()
    with recorder:
        copy.deepcopy(module)(example)
    return _export_program(_ReplayingModule(copy.deepcopy(module), recorder), example)


def has_dynamic_batch(program: ExportedProgram) -> bool:
    """Return whether the batch size of the program's input is still symbolic."""
    (name,) = program.graph_signature.user_inputs
    node = next(node for node in program.graph.nodes if node.name == name)
    return not is_concrete_int(node.meta["val"].shape[0])


def _export_program(module: nn.Module, example: Tensor) -> ExportedProgram:
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    return torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes, strict=False)


class _ValueReplay(TorchFunctionMode):
    """Records the results of `_VALUE_READERS`, and returns them in order during an export."""

    def __init__(self) -> None:
        super().__init__()
        self._recorded: dict[Any, deque[Any]] = defaultdict(deque)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _VALUE_READERS and torch.compiler.is_exporting() and self._recorded[func]:
            return self._recorded[func].popleft()
        result = func(*args, **(kwargs or {}))
        if func in _VALUE_READERS and not torch.compiler.is_exporting():
            self._recorded[func].append(result)
        return result


class _ReplayingModule(nn.Module):
    """Enters the mode inside `forward`, so that it does not see the exporter's own calls."""

    def __init__(self, module: nn.Module, replay: _ValueReplay) -> None:
        super().__init__()
        self.module = module
        self._replay = replay

    def forward(self, images: Tensor) -> Any:
        with self._replay:
            return self.module(images)
