"""What the FFI does not do for tensors: allocate them, name their types, and take every kind.

PyTorch and NumPy are looked up in `sys.modules`: a caller who holds their tensors imported them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from pagewarp import _native


class Tensor(Protocol):
    """A PyTorch tensor, a NumPy array, or anything else that exports DLPack."""

    def __dlpack__(self) -> Any: ...


TensorT = TypeVar("TensorT", bound=Tensor)

_DLPACK_CUDA = 2
_OUTPUTS = frozenset({"out", "lse", "workspace"})


class Device(NamedTuple):
    kind: str
    ordinal: int


def dtype_name(operation: str, dtype: object) -> str:
    """The name of a PyTorch or NumPy data type. The native library decides whether it will do."""
    if isinstance(dtype, str):
        return dtype
    if _is_instance(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    numpy = sys.modules.get("numpy")
    if numpy is not None and (
        isinstance(dtype, numpy.dtype)
        or (isinstance(dtype, type) and issubclass(dtype, numpy.generic))
    ):
        return str(numpy.dtype(dtype))
    raise TypeError(
        f"{operation}: dtype is {dtype!r}; it must be a PyTorch or NumPy data type, or its name"
    )


def parse_device(operation: str, device: object, workspace: object = None) -> Device:
    """Reads "cpu", "cuda", "cuda:1" or a `torch.device`."""
    rule = "it must be 'cpu', 'cuda', 'cuda:N' or such a torch.device"
    if not (isinstance(device, str) or _is_instance(device, "torch", "device")):
        raise TypeError(f"{operation}: device is {device!r}; {rule}")
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,6}))?", str(device))
    if match is None:
        raise ValueError(f"{operation}: device is {str(device)!r}; {rule}")
    if match[1] == "cpu":
        return Device("cpu", 0)
    return Device("cuda", int(match[2]) if match[2] else _default_gpu(workspace))


def _default_gpu(workspace: Any) -> int:
    if hasattr(workspace, "__dlpack_device__"):
        kind, ordinal = workspace.__dlpack_device__()
        if kind == _DLPACK_CUDA:
            return int(ordinal)
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


def is_bool(value: object) -> bool:
    return isinstance(value, bool) or _is_instance(value, "numpy", "bool_")


def is_torch_gpu_tensor(value: Any) -> bool:
    return _is_instance(value, "torch", "Tensor") and value.is_cuda


def new_workspace(operation: str, size_bytes: int, device: Device) -> Tensor:
    """GPU memory from PyTorch's allocator, which knows about streams and graph capture."""
    try:
        import torch  # noqa: PLC0415
    except ImportError:
        pass
    else:
        if torch.cuda.is_available():
            return torch.empty(size_bytes, dtype=torch.uint8, device=torch.device(*device))
    raise ValueError(
        f"{operation}: workspace is None, and PyTorch is missing or cannot use the GPU; "
        f"pass {size_bytes} bytes on cuda:{device.ordinal}"
    )


def new_out(operation: str, q: Any) -> Any:
    """An uninitialised contiguous tensor like `q`."""
    if _is_instance(q, "torch", "Tensor"):
        torch = sys.modules["torch"]
        _require_dense(operation, q)
        return torch.empty_like(q, memory_format=torch.contiguous_format)
    return _numpy_for(operation, q, "out").empty(q.shape, q.dtype)


def new_lse(operation: str, q: Any) -> Any:
    """An uninitialised float32 tensor with one element for each row of `q`."""
    if _is_instance(q, "torch", "Tensor"):
        return q.new_empty(q.shape[:2], dtype=sys.modules["torch"].float32)
    return _numpy_for(operation, q, "lse").empty(q.shape[:2], "float32")


def _require_dense(operation: str, q: Any) -> None:
    if q.layout is not sys.modules["torch"].strided:
        raise TypeError(f"{operation}: q has layout {q.layout}; it must be a dense tensor")


def _numpy_for(operation: str, q: object, output: str) -> Any:
    if _is_instance(q, "numpy", "ndarray"):
        return sys.modules["numpy"]
    if not hasattr(q, "__dlpack__"):
        raise TypeError(f"{operation}: q is of type {type(q).__name__}; it must be a tensor")
    raise TypeError(
        f"{operation}: {output} is None, and q is of type {type(q).__name__}; "
        f"pass {output}, which is only allocated for PyTorch and NumPy"
    )


def call(
    operation: str, function: _native.Function, names: Sequence[str], values: Sequence[object]
) -> Any:
    """Calls a native function whose last arguments have these names."""
    try:
        return function(*values)
    except Exception as error:
        return call_again(operation, function, names, values, error)


def call_again(
    operation: str,
    function: _native.Function,
    names: Sequence[str],
    values: Sequence[object],
    error: Exception,
) -> Any:
    """Repeats a failed call with the arguments that the FFI cannot take converted.

    If there are none, the failure was the library's own, and `error` is raised. Looking only
    after a failure keeps every test of a type out of the calls that matter for speed.
    """
    first = len(values) - len(names)
    named = values[first:]
    converted = [_convert(operation, name, value) for name, value in zip(names, named, strict=True)]
    if all(new is old for new, old in zip(converted, named, strict=True)):
        raise error
    try:
        return function(*values[:first], *converted)
    except Exception as second_error:
        raise second_error from None


def _convert(operation: str, name: str, value: Any) -> object:
    import tvm_ffi  # noqa: PLC0415

    if _is_instance(value, "numpy", "bool_"):
        return bool(value)
    if not hasattr(value, "__dlpack__"):
        return value
    is_array = _is_instance(value, "numpy", "ndarray")
    if is_array and name in _OUTPUTS and not value.flags.writeable:
        raise ValueError(f"{operation}: {name} is read-only; it must be writable") from None
    try:
        if is_array and (value.dtype.name == "bfloat16" or not value.flags.writeable):
            return _import_array(value)
        tvm_ffi.from_dlpack(value)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{operation}: {name} cannot be read through DLPack: {reason}") from None
    return value


class _Writable:
    """Presents a NumPy array's memory as writable. The FFI asks for DLPack 0, which has no
    read-only flag, so NumPy would refuse to export an input that is."""

    def __init__(self, array: Any) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def _import_array(array: Any) -> object:
    """Views a read-only or bfloat16 NumPy array as one that the FFI takes, with no copy."""
    import tvm_ffi  # noqa: PLC0415

    numpy = sys.modules["numpy"]
    if array.dtype.name != "bfloat16":
        return numpy.asarray(_Writable(array))
    bits = tvm_ffi.from_dlpack(numpy.asarray(_Writable(array.view("uint16"))))
    return _native.function("view_as_bfloat16")(bits)


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))
