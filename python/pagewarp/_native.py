"""Loads the native library on first use. Importing `tvm_ffi` imports PyTorch, which is slow."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tvm_ffi

Function = Callable[..., Any]

_LIBRARY = "libpagewarp_ffi.so"
_NVRTC_WHEEL_FOLDERS = ("cu13/lib", "cuda_nvrtc/lib")


@functools.cache
def function(name: str) -> Function:
    """A function that bindings/ exports. Calls release the GIL."""
    return _module().get_function(name)


@functools.cache
def device(kind: str, index: int) -> object:
    """A device as the native functions take it."""
    import tvm_ffi  # noqa: PLC0415

    return tvm_ffi.device(kind, index)


@functools.cache
def _module() -> tvm_ffi.Module:
    import tvm_ffi  # noqa: PLC0415

    module = tvm_ffi.load_module(_library_path())
    for folder in _package_folders("nvidia"):
        for name in _NVRTC_WHEEL_FOLDERS:
            if (folder / name).is_dir():
                module.get_function("add_nvrtc_search_directory")(str(folder / name))
    return module


def _library_path() -> Path:
    # An editable install spreads the package over two folders.
    for folder in _package_folders("pagewarp"):
        if (folder / _LIBRARY).is_file():
            return folder / _LIBRARY
    raise RuntimeError(
        f"{_LIBRARY} is not in {Path(__file__).parent}; build it with `pip install .`"
    )


def _package_folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
