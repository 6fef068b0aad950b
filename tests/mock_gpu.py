"""A torch device that computes on the CPU, but holds code to a GPU's rules.

Its tensors cannot meet the host's, become arrays or use the host's generators. It shows that code
keeps its tensors in the right place, and nothing about CUDA's kernels or speed. A process cannot
remove a device, so `pytest -p mock_gpu` runs tests with it in a process of their own.
"""

import ctypes

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tau_probe.core.devices import FULL_DEVICES

NAME = "mock"

aten = torch.ops.aten
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_COPIES = (aten._copy_from.default, aten._copy_from_and_resize.default)
_TAKE_HOST_INDICES = (aten.index, aten._index_put_impl_)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, kind):
    """The same memory under another device's name, which DLPack keeps after the data pointer."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(_pointer_in(capsule, b"dltensor") + 8).value = kind
    return torch.utils.dlpack.from_dlpack(capsule).as_strided(tensor.shape, tensor.stride())


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _relabelled(value, _DLPACK_CPU) if _is_ours(value) else value


def _each(change, values):
    if isinstance(values, dict):
        return {name: _each(change, value) for name, value in values.items()}
    if isinstance(values, list | tuple):
        return tuple(_each(change, value) for value in values)
    return change(values)


def _check(op, args, kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op}: expected a generator of the device, but found the host's")
    if op.overloadpacket in _TAKE_HOST_INDICES:
        args = (args[0], *args[2:])

    def check(value):
        if isinstance(value, torch.Tensor) and value.ndim and not _is_ours(value):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device")

    _each(check, (args, kwargs))


def _run(op, *args, **kwargs):
    if op in _COPIES:
        _to_host(args[1]).copy_(_to_host(args[0]))
        return args[1]
    _check(op, args, kwargs)
    given = {}

    def lent(value):
        if not _is_ours(value):
            return _to_host(value)
        # An empty output is about to be resized, which borrowed memory cannot be.
        host = _to_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        given[id(host)] = value, host
        return host

    def returned(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            return _relabelled(value, _DLPACK_EXTENSION)
        ours = given[id(value)][0]
        if ours.shape != value.shape:
            _point(ours, _relabelled(value, _DLPACK_EXTENSION))
        return ours

    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _each(returned, op(*_each(lent, args), **_each(lent, kwargs)))


def _point(tensor, source):
    layout = source.storage_offset(), source.shape, source.stride()
    _on_metadata(aten.set_.source_Storage_storage_offset)(tensor, source.untyped_storage(), *layout)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        layout = memory_format or torch.contiguous_format
        _point(tensor, torch.empty(size, dtype=tensor.dtype, device=NAME, memory_format=layout))
    return tensor


def _on_metadata(op):
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args, **kwargs: op.redispatch(keys, *args, **kwargs)


def _deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """The usual one asks the device's allocator for storage, and this device has none."""
    return tensor.clone() if _is_ours(tensor) else usual(tensor, memo)


_setup_privateuseone_for_python_backend(NAME)
FULL_DEVICES.add(NAME)
torch.Tensor.__deepcopy__ = _deep_copy
torch.mock.get_amp_supported_dtype = lambda: [torch.bfloat16]
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _op in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
    _kernels.impl(_op.default, _on_metadata(_op.default), "PrivateUse1")
_kernels.impl(aten.resize_.default, _resize, "PrivateUse1")
for _op in (aten.convolution.default, aten.convolution_backward.default):
    _kernels.impl(_op, lambda *args, op=_op: _run(op, *args), "PrivateUse1")
