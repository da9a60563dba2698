"""What paged and ragged prefill share: query lengths that vary, and masks."""

from __future__ import annotations

from typing import Any

import torch

from pagewarp._options import CustomMask, ItemMask, Mask
from pagewarp.flashinfer import _batch, _restated, _wrapper
from pagewarp.flashinfer._batch import Batch
from pagewarp.flashinfer._plans import Shape


class PrefillWrapper(_wrapper.Wrapper):
    # SGLang plans without `causal` and gives it to `forward`, so the last step is the best guess.
    _forward_was_causal = False
    _custom_mask_buf: torch.Tensor | None = None
    _mask_indptr_buf: torch.Tensor | None = None
    _graph_items: ItemMask | None = None

    def _keep_mask_buffers(self, mask: torch.Tensor | None, indptr: torch.Tensor | None) -> None:
        if mask is None or not self._use_cuda_graph:
            return
        self._check_buffers({"mask_indptr_buf": indptr})
        if (mask.dtype, mask.device, mask.ndim) != (torch.uint8, self.device, 1):
            raise ValueError(
                f"{self._name}: custom_mask_buf is {mask.dtype} {list(mask.shape)} on "
                f"{mask.device}; it must be a uint8 vector on {self.device}"
            )
        self._custom_mask_buf, self._mask_indptr_buf = mask, indptr

    def _schedule_prefill(self, shape: Shape, given: Batch, placed: Batch) -> None:
        tokens = query_len = None
        if given.qo_indptr.is_cpu and given.qo_indptr.numel() > 0:
            starts = given.qo_indptr.numpy()
            tokens = int(starts[-1])
            # A plan that only decodes saves each run a launch.
            may_decode = tokens < len(starts) and not self._use_cuda_graph
            if may_decode and (starts[1:] - starts[:-1]).max(initial=0) <= 1:
                query_len = 1
        self._schedule(shape, placed, tokens, query_len, self._causal or self._forward_was_causal)

    def _check_restated(
        self,
        given: Batch,
        page_size: int | None,
        seq_lens: torch.Tensor | None,
        seq_lens_q: torch.Tensor | None,
        block_tables: torch.Tensor | None = None,
    ) -> None:
        operation = self._plan_name
        if seq_lens is not None or block_tables is not None:
            _restated.check_keys(operation, self._backend, given, page_size, seq_lens, block_tables)
        if seq_lens_q is not None:
            _restated.check_queries(operation, given.qo_indptr, seq_lens_q)

    def _set_masks(
        self,
        batch: Batch,
        page_size: int | None,
        custom: tuple[torch.Tensor | None, torch.Tensor | None],
        items: tuple[torch.Tensor | None, torch.Tensor | None, int],
    ) -> None:
        """A custom mask replaces `causal`. The rule for items is causal in itself."""
        found = self._custom_mask(batch, page_size, *custom), self._item_mask(*items)
        masks: list[Mask] = [mask for mask in found if mask is not None]
        self._masks, self._masked_causal = masks, found[1] is not None

    def _custom_mask(
        self,
        batch: Batch,
        page_size: int | None,
        entries: torch.Tensor | None,
        packed: torch.Tensor | None,
    ) -> CustomMask | None:
        name = "custom_mask" if packed is None else "packed_custom_mask"
        mask = None
        if packed is not None:
            if packed.dtype is not torch.uint8:
                raise TypeError(
                    f"{self._plan_name}: {name} has dtype {packed.dtype}; it must be uint8"
                )
            mask = _batch.custom_mask(self._vector(packed), batch, page_size, packed=True)
        elif entries is not None and self._use_cuda_graph:
            mask = _batch.packed_mask(self._vector(entries).bool(), batch, page_size)
        elif entries is not None:
            mask = _batch.custom_mask(self._vector(entries).bool(), batch, page_size, packed=False)
        if not self._use_cuda_graph:
            return mask
        if mask is not None:
            least_bytes = packed.numel() if packed is not None else _numel(entries) // 8
            self._fill_mask_buffers(name, mask, least_bytes)
        if self._custom_mask_buf is None:
            return None
        return CustomMask(self._custom_mask_buf, self._mask_indptr_buf)

    def _fill_mask_buffers(self, name: str, mask: Any, least_bytes: int) -> None:
        data, indptr = self._custom_mask_buf, self._mask_indptr_buf
        if data is None or indptr is None or least_bytes > len(data):
            raise ValueError(
                f"{self._plan_name}: {name} packs into {least_bytes} bytes; with use_cuda_graph "
                f"it must fit the constructor's custom_mask_buf, which has {_numel(data)}"
            )
        _wrapper.fill(data, mask.data[: len(data)])
        _wrapper.fill(indptr, mask.indptr)

    def _item_mask(
        self, prefix_lens: torch.Tensor | None, positions: torch.Tensor | None, row_len: int
    ) -> ItemMask | None:
        if prefix_lens is None and positions is None:
            return None
        operation = self._plan_name
        if prefix_lens is None or positions is None:
            raise ValueError(
                f"{operation}: one of prefix_len_ptr and token_pos_in_items_ptr is None; "
                "they must be given together"
            )
        if row_len <= 0 or positions.numel() % row_len:
            raise ValueError(
                f"{operation}: token_pos_in_items_len is {row_len}; it must be positive and "
                f"divide the {positions.numel()} entries of token_pos_in_items_ptr"
            )
        tensors = self._vector(prefix_lens), self._vector(positions).view(-1, row_len)
        return self._in_graph_memory(*tensors) if self._use_cuda_graph else ItemMask(*tensors)

    def _in_graph_memory(self, prefix_lens: torch.Tensor, positions: torch.Tensor) -> ItemMask:
        """The constructor takes no buffers for items, so the first plan's are copied and kept."""
        if self._graph_items is None:
            self._graph_items = ItemMask(prefix_lens.clone(), positions.clone())
        kept: Any = self._graph_items
        if len(positions) != len(kept[1]) or positions.shape[1] > kept[1].shape[1]:
            raise ValueError(
                f"{self._plan_name}: token_pos_in_items_ptr has shape {list(positions.shape)}; "
                f"with use_cuda_graph it must fit the first plan's {list(kept[1].shape)}"
            )
        kept[0].copy_(prefix_lens)
        kept[1][:, : positions.shape[1]].copy_(positions)
        return self._graph_items

    def _vector(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and self._uploader:
            # A fresh pinned copy, as the caller may change its own before the transfer runs.
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            tensor = pinned.copy_(tensor).to(self.device, non_blocking=True)
        return tensor.contiguous().view(-1)


def _numel(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.numel()
