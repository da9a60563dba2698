"""The workload of a `ShapedCase`."""

import os
from typing import Any

import torch

import pagewarp
from pagewarp.bench import _checks
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._shaped_case import ShapedCase

# e5m2 has one bit less than e4m3.
_ROW_BOUNDS = _checks.ATTENTION_BOUNDS | {
    "float8_e5m2": 2 * _checks.ATTENTION_BOUNDS["float8_e4m3fn"]
}
_HOST_COPIES = 3  # The inputs, the wider values that they are drawn from, and the reference.


def require_memory(device: str, size_bytes: int) -> None:
    """A GPU refuses an allocation that is too large, but the host would kill the process."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device == "cpu" and _HOST_COPIES * size_bytes > memory_bytes:
        raise RuntimeError(
            f"the tensors take {size_bytes / 2**30:.1f} GiB; on the CPU they may take "
            f"1/{_HOST_COPIES} of the {memory_bytes / 2**30:.1f} GiB of memory"
        )


def rounding_error(exact: torch.Tensor, dtype: torch.dtype) -> float:
    """The worst relative L2 error of a row that storing it in this type causes."""
    stored = exact.float().to(dtype).double()
    return float(((stored - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


class ShapedWorkload(AttentionWorkload):
    case: ShapedCase

    def __init__(self, case: ShapedCase, device: str) -> None:
        require_memory(device, case.tensor_bytes(case.page_size or 1))
        self._seeded = torch.Generator(device).manual_seed(case.seed)
        super().__init__(case, device)
        self._usual_out_dtype = self.out.dtype
        self.out = torch.empty_like(self.out, dtype=getattr(torch, case.out_dtype))
        self.bytes_moved = case.tensor_bytes()
        self._table = self._block_table() if case.block_table else None

    def kv_index(self) -> Any:
        return self._table or super().kv_index()

    def error_of(self, out: torch.Tensor) -> float:
        rows, exact = self._reference
        bound = _ROW_BOUNDS[self.case.dtype]
        if self.out.dtype != self._usual_out_dtype:
            bound += 2 * rounding_error(exact, self.out.dtype)
        return _checks.check_rows(out.float(), rows, exact, bound)

    def _block_table(self) -> pagewarp.BlockTable:
        rows = torch.tensor_split(self.pages, self._page_starts[:-1])[1:]
        table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
        return pagewarp.BlockTable(table, self._int32([keys for _, keys in self.case.requests]))

    def _normal(self, dtype: str, *shape: int) -> torch.Tensor:
        self._generator = self._seeded
        if len(shape) < 4 or not self.case.heads_first:
            return super()._normal(dtype, *shape)
        pages, slots, heads, dim = shape
        return super()._normal(dtype, pages, heads, slots, dim).transpose(1, 2)
