"""What the FFI does not do for tensors: name their types and devices, and take every kind.

PyTorch and NumPy are looked up in `sys.modules`: a caller who holds their tensors imported them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from pagewarp import _native


class Tensor(Protocol):
    """A PyTorch tensor, a NumPy array, or anything else that exports DLPack."""

    def __dlpack__(self) -> Any: ...


TensorT = TypeVar("TensorT", bound=Tensor)

_DLPACK_CUDA = 2
ML_DTYPES = frozenset({"bfloat16", "float8_e4m3fn", "float8_e5m2"})
_ALWAYS_WRITTEN = frozenset({"out", "lse", "status", "workspace"})


class Device(NamedTuple):
    kind: str
    ordinal: int


def dtype_name(operation: str, dtype: object, argument: str = "dtype") -> str:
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
        f"{operation}: {argument} is {dtype!r}; "
        "it must be a PyTorch or NumPy data type, or its name"
    )


def dtype_of(tensor: Any) -> str | None:
    """The name of the data type of a PyTorch tensor or a NumPy array, and else None."""
    if _is_instance(tensor, "torch", "Tensor") or _is_instance(tensor, "numpy", "ndarray"):
        return str(tensor.dtype).removeprefix("torch.")
    return None


def row_size(tensor: Any) -> int:
    """The size of the last axis; 0 for what has none."""
    if not hasattr(tensor, "shape") and hasattr(tensor, "__dlpack__"):
        import tvm_ffi  # noqa: PLC0415

        tensor = tvm_ffi.from_dlpack(tensor)
    shape = getattr(tensor, "shape", ())
    return int(shape[-1]) if shape else 0


def row_count(matrix: Any) -> int:
    """0 for what is no matrix, which the native library then refuses."""
    shape: tuple[int, ...] = getattr(matrix, "shape", ())
    return shape[0] if len(shape) == 2 else 0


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


def call(
    operation: str,
    function: _native.Function,
    names: Sequence[str],
    values: Sequence[object],
    written: Collection[str] = (),
) -> Any:
    """Calls a native function whose last arguments have these names."""
    try:
        return function(*values)
    except Exception as error:
        return call_again(operation, function, names, values, error, written)


def call_again(
    operation: str,
    function: _native.Function,
    names: Sequence[str],
    values: Sequence[object],
    error: Exception,
    written: Collection[str] = (),
) -> Any:
    """Repeats a failed call with the arguments that the FFI cannot take converted.

    If there are none, the failure was the library's own, and `error` is raised. Looking only
    after a failure keeps every test of a type out of the calls that matter for speed.

    A read-only NumPy array always fails the first call, and is passed on only as an input.
    `written` names the outputs that are not in `_ALWAYS_WRITTEN`.
    """
    first = len(values) - len(names)
    named = values[first:]
    for name, value in zip(names, named, strict=True):
        if (name in _ALWAYS_WRITTEN or name in written) and _is_read_only(value):
            raise ValueError(f"{operation}: {name} is read-only; it must be writable") from None
    converted = [_convert(operation, name, value) for name, value in zip(names, named, strict=True)]
    if all(new is old for new, old in zip(converted, named, strict=True)):
        raise error
    try:
        return function(*values[:first], *converted)
    except Exception as second_error:
        raise second_error from None


def _is_read_only(value: Any) -> bool:
    return _is_instance(value, "numpy", "ndarray") and not value.flags.writeable


def _convert(operation: str, name: str, value: Any) -> object:
    import tvm_ffi  # noqa: PLC0415

    if _is_instance(value, "numpy", "bool_"):
        return bool(value)
    if not hasattr(value, "__dlpack__"):
        return value
    is_array = _is_instance(value, "numpy", "ndarray")
    try:
        if is_array and (value.dtype.name in ML_DTYPES or not value.flags.writeable):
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
    """Views a NumPy array that is read-only, or has a type of ml_dtypes, as the FFI needs."""
    import tvm_ffi  # noqa: PLC0415

    numpy = sys.modules["numpy"]
    if array.dtype.name not in ML_DTYPES:
        return numpy.asarray(_Writable(array))
    bits = tvm_ffi.from_dlpack(numpy.asarray(_Writable(array.view(f"u{array.itemsize}"))))
    return _native.function("view_as")(bits, array.dtype.name)


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))
