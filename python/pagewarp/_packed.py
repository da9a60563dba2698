"""Packed weights and their products. The native library checks every tensor."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, Literal

from pagewarp import _allocate, _native, _tensors
from pagewarp._tensors import Tensor

_HEADER_BYTES = 128
_CHECKPOINT = ("format", "bits", "group_size", "weights", "scales", "zeros", "group_index", "dtype")
_PRODUCT = ("weights", "a", "a_scales", "bias", "out", "workspace")
_HALF_DTYPES = ("float16", "bfloat16")


class PackedWeights:
    """Weights in pagewarp's own layout. Store `data`, and open it again with this class.

    Args:
        data: A uint8 PyTorch tensor on any device, or NumPy array. It is not copied. Only its
            header is read, which waits for a GPU.

    Raises:
        ValueError: The bytes are not packed weights, are cut short, or have an unknown version.
        TypeError: `data` is no such tensor.
    """

    def __init__(self, data: Tensor) -> None:
        tensor: Any = data
        if (dtype := _tensors.dtype_of(tensor)) != "uint8":
            raise TypeError(
                f"PackedWeights: data is of type {dtype or type(tensor).__name__}; "
                "it must be a uint8 PyTorch tensor or NumPy array"
            )
        if tensor.ndim != 1:
            raise ValueError(f"PackedWeights: data has {tensor.ndim} axes; it must have 1")
        header = tensor[:_HEADER_BYTES]
        self._open(len(tensor), header.cpu() if hasattr(header, "cpu") else header)
        self._data = tensor

    def _open(self, size_bytes: int, header: Any) -> None:
        fields = _call("PackedWeights", "open_packed", ("data",), (size_bytes, header))
        self._info, kind, dtype, experts, *sizes = fields
        self._header = bytes(header.tolist()).hex()
        self._kind, self._dtype = str(kind), str(dtype)
        self._shape: tuple[int, ...] = (experts, *sizes) if experts else tuple(sizes)

    @property
    def data(self) -> Any:
        """The whole packed form, as uint8 [bytes]."""
        return self._data

    @property
    def kind(self) -> str:
        """One of "int4", "int8", "sparse_fp8" and "sparse_int4"."""
        return self._kind

    @property
    def dtype(self) -> str:
        """The name of the activations' type."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """(channels, depth), or (experts, channels, depth)."""
        return self._shape

    def to(self, device: object) -> PackedWeights:
        """The same weights as a PyTorch tensor on this device."""
        _tensors.parse_device("PackedWeights.to", device)
        torch = importlib.import_module("torch")
        return self._with_data(torch.as_tensor(self._data, device=device))

    def unpack(self) -> Any:
        """The weights that products use, as float32 on the CPU."""
        data = self._data.cpu() if hasattr(self._data, "cpu") else self._data
        out = _new_like(data, self._shape, "float32")
        _call("unpack_weights", "unpack_weights", ("data", "out"), (self._info, data, out))
        return out

    def workspace_bytes(self, tokens: int) -> int:
        """A workspace of this size serves `packed_gemm` with up to so many tokens."""
        return int(_native.function("packed_gemm_workspace_bytes")(self._info, tokens))

    def _with_data(self, data: Tensor) -> PackedWeights:
        """`data` is a copy of these bytes."""
        other = object.__new__(PackedWeights)
        vars(other).update(vars(self), _data=data)
        return other

    def __reduce__(self) -> tuple[object, ...]:
        return PackedWeights, (self._data,)

    def __repr__(self) -> str:
        return f"PackedWeights(kind={self._kind!r}, shape={self._shape}, dtype={self._dtype!r})"


def with_header(data: Any, header: str) -> PackedWeights:
    """Opens `data` by the `_header` of its weights, and so without waiting for a GPU."""
    return _without_data(data.shape[0], header)._with_data(data)


@functools.lru_cache(maxsize=1024)
def _without_data(size_bytes: int, header: str) -> PackedWeights:
    torch = sys.modules["torch"]
    weights = object.__new__(PackedWeights)
    weights._open(size_bytes, torch.frombuffer(bytearray.fromhex(header), dtype=torch.uint8))
    return weights


def pack_weights(
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_index: Tensor | None = None,
    *,
    format: Literal["gptq", "gptq_v2", "awq", "compressed-tensors"],
    bits: int = 4,
    group_size: int | None,
    dtype: object = None,
) -> PackedWeights:
    """Packs a layer's tensors, as its checkpoint stores them, on the CPU.

    All or none of the tensors have a leading axis of experts.

    Args:
        weights: int32: `qweight` or `weight_packed`.
        scales: float16, bfloat16 or float32: `scales` or `weight_scale`.
        zeros: int32: `qzeros` or `weight_zero_point`. None is 2^(bits - 1) everywhere.
        group_index: int32 [depth]: `g_idx` or `weight_g_idx`. Experts cannot have act-order.
        format: The checkpoint's.
        bits: 4 or 8. AWQ has 4.
        group_size: A multiple of 32. None or -1 is a whole row.
        dtype: Of the activations, float16 or bfloat16. Scales are rounded to it. None is theirs.

    Returns:
        Weights on the CPU, in a NumPy array if `weights` is one, and else a PyTorch tensor.

    Raises:
        ValueError: The tensors do not fit the format, or hold a value that cannot be packed.
        TypeError: An argument has a wrong type.
    """
    operation = "pack_weights"
    name = None if dtype is None else _tensors.dtype_name(operation, dtype)
    checkpoint = (format, bits, group_size, weights, scales, zeros, group_index, name)
    size = _call(operation, "packed_size", _CHECKPOINT, checkpoint)
    data = _new_like(weights, (size,), "uint8")
    _call(operation, "pack_weights", (*_CHECKPOINT, "out"), (*checkpoint, data))
    return PackedWeights(data)


def packed_gemm(
    a: Tensor,
    weights: PackedWeights,
    *,
    a_scales: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """`a @ weights.T + bias`, summed in float32. On a GPU it only enqueues kernels.

    Args:
        a: The activations, [tokens, depth], of `weights.dtype`.
        weights: Without experts, and on the same device.
        a_scales: For FP8 activations: float32, one value, [tokens] or [tokens, 1]. None is 1.
        bias: [channels], of the type of `out`.
        out: [tokens, channels], of `weights.dtype`; for FP8, float16 or bfloat16. None allocates
            it, for FP8 in the type of `bias`, or else bfloat16.
        workspace: Memory of any content. Act-order needs one, and small products run faster with
            one; see `PackedWeights.workspace_bytes`. None allocates what the call would use, if
            `a` is a PyTorch tensor or a NumPy array.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if not isinstance(weights, PackedWeights):
        raise TypeError(
            f"packed_gemm: weights is of type {type(weights).__name__}; it must be a PackedWeights"
        )
    if out is None:
        out = _new_out(a, weights, bias)
    can_allocate = workspace is None and (
        hasattr(a, "new_empty") or _tensors.dtype_of(a) is not None
    )
    tensors = (weights._info, weights._data, a, a_scales, bias, out)
    if wanted := _call("packed_gemm", "packed_gemm", _PRODUCT, (can_allocate, *tensors, workspace)):
        workspace = _new_like(a, (wanted,), "uint8")
        _call("packed_gemm", "packed_gemm", _PRODUCT, (False, *tensors, workspace))
    return out


def _call(operation: str, function: str, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _tensors.call(operation, _native.function(function), names, values)


def _new_like(tensor: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """In the tensor's framework and on its device. Other frameworks get PyTorch on the CPU."""
    if hasattr(tensor, "new_empty"):
        return tensor.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    if _tensors.dtype_of(tensor) is not None:
        return sys.modules["numpy"].empty(shape, dtype)
    torch = importlib.import_module("torch")
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")


def _new_out(a: Any, weights: PackedWeights, bias: Any) -> Any:
    given = _tensors.dtype_of(a)
    if given is None:
        raise _allocate.refusal("packed_gemm", "a", a)
    if given != weights.dtype:
        raise TypeError(f"packed_gemm: a has dtype {given}; it must be {weights.dtype}")
    if given not in _HALF_DTYPES:
        given = "float16" if _tensors.dtype_of(bias) == "float16" else "bfloat16"
    shape = _tensors.row_count(a), weights.shape[-2]
    return _allocate.empty("packed_gemm", "a", a, shape, given)
