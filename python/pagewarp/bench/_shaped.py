"""The workload of a `ShapedCase`."""

from typing import Any

import torch

import pagewarp
from pagewarp.bench import _checks
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._shaped_case import ShapedCase
from pagewarp.bench._workload import require_memory

# e5m2 has one bit less than e4m3.
_ROW_BOUNDS = _checks.ATTENTION_BOUNDS | {
    "float8_e5m2": 2 * _checks.ATTENTION_BOUNDS["float8_e4m3fn"]
}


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
            bound += 2 * _checks.rounding_error(exact, self.out.dtype)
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
