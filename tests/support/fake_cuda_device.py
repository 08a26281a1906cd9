"""A fake GPU for PyTorch: the CPU computes, but tensors follow CUDA's placement rules."""

import collections
import contextlib
import importlib
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from edgeadapt.engine import device as device_module
from edgeadapt.engine.device_selection import select_device

# "meta" is the only other device type that autograd accepts without a driver.
FAKE_DEVICE = torch.device("meta")
HOST = torch.device("cpu")
aten = torch.ops.aten
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WORKFLOWS = ("collect", "compare", "diagnose", "fit", "train")

# Calls of each operator on the fake device, and "device_to_host" transfers, since installation.
operation_counts = collections.Counter()


class FakeDeviceTensor(torch.Tensor):
    """A tensor that reports `FAKE_DEVICE`, and stores its values in `host_tensor`."""

    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_tensor):
        layout = {"strides": host_tensor.stride(), "storage_offset": host_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, host_tensor.shape, dtype=host_tensor.dtype, device=FAKE_DEVICE, **layout
        )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch_operator(func, args, kwargs or {})

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":  # A module sets it to change its memory format.
            self.host_tensor = value.host_tensor

    def tolist(self):
        operation_counts["device_to_host"] += 1
        return self.host_tensor.tolist()

    def __reduce_ex__(self, protocol):
        return self.host_tensor.detach().__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.host_tensor, spec)


def dispatch_operator(func, args, kwargs):
    """Run an ATen operator on the CPU, or raise if CUDA would reject its mix of devices."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_device_input = any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
    if not has_device_input and kwargs.get("device") != FAKE_DEVICE:
        return func(*args, **kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} got the host's generator")
    operation_counts[func.overloadpacket.__name__] += 1
    is_copy = func.overloadpacket is aten.copy_
    if has_device_input and not is_copy:
        check_placement(func, args, tensors)
    host_args, host_kwargs = tree_map_only(
        FakeDeviceTensor, lambda tensor: tensor.host_tensor, (args, kwargs)
    )
    result = func(*host_args, **host_kwargs | ({"device": HOST} if kwargs.get("device") else {}))
    if kwargs.get("device") == HOST or (is_copy and args[0].device == HOST):
        operation_counts["device_to_host"] += 1
        return result
    result = tree_map_only(torch.Tensor, FakeDeviceTensor, result)
    return result if result is None else return_and_correct_aliasing(func, args, kwargs, result)


def check_placement(func, args, tensors):
    """CUDA accepts host tensors only as scalars, or as indices into a device tensor."""
    is_indexing = func.overloadpacket in INDEXING_OPERATORS and args[0].device == FAKE_DEVICE
    index_ids = {id(index) for index in args[1]} if is_indexing else set()
    for tensor in tensors:
        if tensor.device == HOST and tensor.dim() and id(tensor) not in index_ids:
            raise RuntimeError(f"{func} got tensors on two devices")
    if func._schema.is_mutable and tensors[0].device == HOST:
        raise RuntimeError(f"{func} writes to the host from the device")


class OperatorMode(TorchDispatchMode):
    """Routes factory operators and transfers, which have no device input, to the fake."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch_operator(func, args, kwargs or {})


class ConstructorMode(TorchFunctionMode):
    """Handles constructors, which discard their data on "meta" before any operator sees it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == FAKE_DEVICE:
            return func(*args, **kwargs | {"device": HOST}).to(FAKE_DEVICE)
        if func is torch.Tensor.new_tensor and args[0].device == FAKE_DEVICE:
            return args[0].host_tensor.new_tensor(*args[1:], **kwargs).to(FAKE_DEVICE)
        return func(*args, **kwargs)


def install_fake_device(monkeypatch):
    """Make every workflow compute on the fake device, whichever device it is given."""
    for name in WORKFLOWS:
        importlib.import_module(f"edgeadapt.workflows.{name}")
    use_device = device_module.use_device
    autocast = torch.autocast

    @contextlib.contextmanager
    def use_fake_device(*arguments):
        with ConstructorMode(), OperatorMode(), use_device(*arguments) as context:
            yield context

    _patch_all_references(monkeypatch, select_device, lambda name: FAKE_DEVICE)
    _patch_all_references(monkeypatch, use_device, use_fake_device)
    pixel_counts = device_module.MICRO_BATCH_PIXELS
    monkeypatch.setitem(pixel_counts, FAKE_DEVICE.type, pixel_counts["cpu"])
    monkeypatch.setattr(device_module, "supports_bfloat16", lambda device: False)
    monkeypatch.setattr(
        device_module.DeviceContext,
        "move_to_device_if_fits",
        lambda self, images: images.to(self.device),
    )
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kw: autocast("cpu", *args, **kw))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    operation_counts.clear()


def _patch_all_references(monkeypatch, original, replacement):
    """Replace the function `original` in every edgeadapt module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("edgeadapt.") and vars(module).get(original.__name__) is original:
            monkeypatch.setattr(module, original.__name__, replacement)
