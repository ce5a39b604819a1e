"""A stand-in for CUDA graph capture on CPU tensors.

As on a GPU, capture keeps the operations with the very tensors and Python numbers that they were given. A
replay therefore misses a number that has changed since, and a tensor that was replaced, not written to.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

HOST_READS = {
    "item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique",
    "__bool__", "__int__", "__float__", "__index__",
}  # fmt: skip
_recorders = []


class HostReadError(AssertionError):
    pass


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in HOST_READS and _recorders:
            raise HostReadError(f"{func.__name__} waits for the device, which is not allowed during capture")
        return func(*args, **(kwargs or {}))


def waits(func, args):
    if func in (
        torch.ops.aten.index.Tensor,
        torch.ops.aten.index_put_.default,
    ):  # Only a mask must be counted.
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if waits(func, args):
            raise HostReadError(f"{func} waits for the device, which is not allowed during capture")
        # Capture computes nothing, so what it stores must not reach a recurrent state.
        result = args[0] if func is torch.ops.aten.index_put_.default else func(*args, **(kwargs or {}))
        inputs = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        fresh = all(t.untyped_storage().data_ptr() not in inputs for t in tree_leaves(result))
        if fresh or func._schema.is_mutable:
            self.operations.append((func, args, kwargs or {}, tree_leaves(result) if fresh else []))
        return result

    def replay(self):
        for func, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=False):
                output.copy_(value)


@contextlib.contextmanager
def recording():
    recorder = Recorder()
    _recorders.append(recorder)
    try:
        with NoHostReads(), recorder:
            yield recorder
    finally:
        _recorders.pop()


def kernel(function):
    """One launch: under capture it is recorded whole, with its arguments, and does not run."""

    def launch(*args):
        if not _recorders:
            return function(*args)
        with _disable_current_modes():
            _recorders[-1].operations.append((function, args, {}, []))
        return None

    return launch


def capture(forward):
    with recording() as recorder:
        output = forward()
    for tensor in filter(torch.is_tensor, tree_leaves(output)):
        tensor.fill_(torch.nan)  # Capture computes nothing.
    return recorder.replay, output
