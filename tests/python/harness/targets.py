"""Where a case runs. A target copies CPU tensors there and back, with their whole storage, so
that strides survive and so does the poison between the rows."""

import ctypes
import weakref
from contextlib import contextmanager

import pytest
import torch

KERNEL_SETS = {"hopper": "auto", "portable": "portable", "portable:sm_86": "portable:sm_86"}
# The last set differs mainly in having no FP8 instructions and less shared memory.
USUAL_KERNEL_SETS = ("hopper", "portable")
every_kernel_set = pytest.mark.kernel_sets(*KERNEL_SETS)

_DLPACK_CUDA = 2
_CAPABILITY_MAJOR = 75
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def storage_of(tensor):
    """Every element of the tensor's storage, as a flat tensor of its type."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _viewed_like(storage, tensor):
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class TorchTarget:
    """The CPU, or a GPU through PyTorch."""

    def __init__(self, device):
        self.device = self.oracle_device = device

    def is_hopper(self):
        return torch.cuda.get_device_capability(self.device)[0] == 9

    def put(self, tensor):
        return _viewed_like(storage_of(tensor).to(self.device, copy=True), tensor)

    def poisoned_bytes(self, count):
        return torch.full((count,), 0xFF, dtype=torch.uint8, device=self.device)

    def get(self, placed):
        return _viewed_like(storage_of(placed).to("cpu", copy=True), placed)

    def write(self, placed, tensor):
        storage_of(placed).copy_(storage_of(tensor))


class DriverTarget:
    """A CUDA driver, real or simulated, with no PyTorch in between. Each tensor is an allocation
    of its own, so a stray access lands outside all of them."""

    oracle_device = "cpu"

    def __init__(self, library, index=0):
        self.library, self.index, self.device = library, index, f"cuda:{index}"
        self._driver = ctypes.CDLL(str(library))
        self._context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), index)

    def is_hopper(self):
        major = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, self.index)
        return major.value == 9

    def put(self, tensor):
        address = ctypes.c_uint64()
        size = max(storage_of(tensor).nbytes, 16)
        with self.current():
            self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        memory = (ctypes.c_uint8 * size).from_address(address.value)
        weakref.finalize(memory, self._free, address).atexit = False
        alias = _viewed_like(torch.frombuffer(memory, dtype=tensor.dtype), tensor)
        placed = DriverTensor(alias, self.index)
        self.write(placed, tensor)
        return placed

    def poisoned_bytes(self, count):
        return self.put(torch.full((count,), 0xFF, dtype=torch.uint8))

    def get(self, placed):
        source = storage_of(placed.alias)
        storage = torch.empty(source.shape, dtype=source.dtype)
        with self.current():
            self._call("cuMemcpyDtoHAsync_v2", *_copy_arguments(storage, source), None)
            self._call("cuStreamSynchronize", None)
        return _viewed_like(storage, placed.alias)

    def write(self, placed, tensor):
        if storage_of(tensor).numel() > 0:
            with self.current():
                arguments = _copy_arguments(storage_of(placed.alias), storage_of(tensor))
                self._call("cuMemcpyHtoD_v2", *arguments)

    @contextmanager
    def current(self):
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def current_context(self):
        context = ctypes.c_void_p()
        self._call("cuCtxGetCurrent", ctypes.byref(context))
        return context.value

    def _free(self, address):
        with self.current():
            self._driver.cuMemFree_v2(address)  # It may repeat a fault that a test has reported.

    def _call(self, name, *arguments):
        if code := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(code, ctypes.byref(text))
            raise RuntimeError(f"{name} returned {code}: {(text.value or b'').decode()}")


def _copy_arguments(to, source):
    assert to.nbytes >= source.nbytes
    addresses = ctypes.c_void_p(to.data_ptr()), ctypes.c_void_p(source.data_ptr())
    return *addresses, ctypes.c_size_t(source.nbytes)


class DriverTensor:
    """Device memory, offered over DLPack. `alias` is a CPU tensor at the same address, which is
    never read or written: it only makes the capsule."""

    def __init__(self, alias, index):
        self.alias, self._index = alias, index
        self.shape, self.dtype = alias.shape, alias.dtype

    def __repr__(self):
        return f"DriverTensor({tuple(self.shape)}, {self.dtype}, cuda:{self._index})"

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self._index

    def __dlpack__(self, **_):
        capsule = self.alias.__dlpack__()
        # A DLTensor starts with its data pointer, then the type and the index of its device.
        device = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(device)[:] = self.__dlpack_device__()
        return capsule
