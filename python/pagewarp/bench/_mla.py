"""The cases of dense and sparse MLA, their inputs, and pagewarp's way to compute them."""

import bisect
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import torch

from pagewarp._attention import BlockTable, Status
from pagewarp._mla import MlaPlan, sparse_mla, sparse_mla_workspace_size
from pagewarp._mla_cache import MlaCache
from pagewarp.bench import _checks
from pagewarp.bench._deepseek_cases import GROUP, LATENT, MlaCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_E4M3 = torch.float8_e4m3fn
_SCALES_END = LATENT + 4 * LATENT // GROUP  # In the bytes of a record.
_DRAWS_AT_ONCE = 1 << 26


class MlaWorkload:
    """Standard normal data in shuffled pages. Copies hold equal values, so one reference serves."""

    def __init__(self, case: MlaCase, device: str = "cuda") -> None:
        self.case = case
        self.device = device
        self._generator = torch.Generator(device).manual_seed(case.seed)
        query_lens, kv_lens = zip(*case.batch, strict=True)
        self._query_starts = list(accumulate(query_lens, initial=0))
        self.page_counts = [-(-keys // case.page_size) for keys in kv_lens]
        tokens, pages = sum(query_lens), sum(self.page_counts)
        require_memory(
            device, 2 * case.channels * (2 * tokens * case.heads + pages * case.page_size)
        )
        self.pages = torch.randperm(pages, generator=self._generator, device=device).int()
        self._table = torch.nn.utils.rnn.pad_sequence(
            list(torch.split(self.pages, self.page_counts)), True
        )
        self.kv = BlockTable(self._table, self.pages.new_tensor(kv_lens))
        self.query_indptr = self.pages.new_tensor(self._query_starts)
        self.slots = self._draw_slots(case.slots) if case.slots else None

        q = self._normal(tokens, case.heads, case.channels)
        self.out = q.new_empty((tokens, case.heads, LATENT))
        q = q.to(_E4M3) if case.fp8_queries else q
        cache = cache_of(case, self._normal(pages, case.page_size, case.channels))

        slots = self.slots
        rows_read = sum(kv_lens) if slots is None else int(slots.flatten().bincount().bool().sum())
        input_bytes = q.nbytes + rows_read * case.row_bytes
        self.flops = case.flops()
        self.bytes_moved = input_bytes + self.out.nbytes
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        self.inputs = [(q, cache), *((q.clone(), _clone(cache)) for _ in range(self.copies - 1))]

    def scheduled_plan(self) -> MlaPlan:
        plan = MlaPlan(**self.case.spec(), device=self.device)
        plan.schedule(self.query_indptr, self.kv, causal=self.case.causal)
        return plan

    def candidate(self) -> Candidate:
        if self.slots is not None:
            return self._sparse_candidate(self.slots)
        plan = self.scheduled_plan()

        def call(copy: int) -> object:
            (q, cache), case = self.inputs[copy], self.case
            return plan.run(
                q.to(self.out.dtype), cache, scale=case.scale, causal=case.causal, out=self.out
            )

        return self._checked(call, plan.take_status)

    def error_of(self, out: torch.Tensor, bound: float | None = None) -> float:
        """The worst error of a sampled row. Raises WrongResultError if it is out of bounds."""
        bound = bound or _checks.ATTENTION_BOUNDS[self.case.dtype]
        return _checks.check_rows(out, *self._reference, bound)

    def _sparse_candidate(self, slots: torch.Tensor) -> Candidate:
        size = sparse_mla_workspace_size(heads=self.case.heads, device=self.device)
        workspace, status = slots.new_empty(size.preferred, dtype=torch.uint8), slots.new_zeros(1)

        def call(copy: int) -> object:
            q, cache = self.inputs[copy]
            return sparse_mla(
                q,
                cache,
                slots,
                scale=self.case.scale,
                out=self.out,
                status=status,
                workspace=workspace,
            )

        return self._checked(call, lambda: Status(int(status)))

    def _checked(self, call: Callable[[int], object], status: Callable[[], Status]) -> Candidate:
        def check(compute: Callable[[], object]) -> float:
            self.out.fill_(torch.nan)
            compute()
            if faults := status():
                raise _checks.WrongResultError(f"the status is {faults!r}")
            return self.error_of(self.out)

        return Candidate(call, check)

    @cached_property
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        q, cache = self.inputs[0]
        tokens, exact = _checks.sample_rows(len(q)), []
        for token in tokens:
            keys = real_values(cache, self._slots_of(token))
            weights = (q[token].double() @ keys.T * self.case.scale).softmax(-1)
            exact.append(weights @ keys[:, :LATENT])
        return torch.tensor(tokens, device=self.device), torch.stack(exact)

    def _slots_of(self, token: int) -> torch.Tensor:
        if self.slots is not None:
            return self.slots[token]
        request = bisect.bisect_right(self._query_starts, token) - 1
        later = self._query_starts[request + 1] - 1 - token
        positions = torch.arange(
            self.case.batch[request][1] - self.case.causal * later, device=self.device
        )
        return self._slots_at(request, positions)

    def _slots_at(self, request: int, positions: torch.Tensor) -> torch.Tensor:
        size = self.case.page_size
        return (self._table[request, positions // size] * size + positions % size).int()

    def _draw_slots(self, count: int) -> torch.Tensor:
        """Uniformly and without replacement, separately for each token."""
        parts = []
        for request, (queries, keys) in enumerate(self.case.batch):
            step = max(_DRAWS_AT_ONCE // keys, 1)
            for first in range(0, queries, step):
                draws = torch.rand(
                    min(step, queries - first), keys, generator=self._generator, device=self.device
                )
                parts.append(self._slots_at(request, draws.topk(count).indices))
        return torch.cat(parts)

    def _normal(self, *shape: int) -> torch.Tensor:
        dtype = getattr(torch, self.case.dtype)
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self.device)


def cache_of(case: MlaCase, rows: torch.Tensor) -> MlaCache:
    """With scales that are powers of two, so the quotients are exact."""
    if not (case.records or case.group_scales):
        return MlaCache(rows.to(_E4M3) if case.fp8 else rows)
    groups, rope = torch.unflatten(rows[..., :LATENT], -1, (-1, GROUP)), rows[..., LATENT:]
    scales = (groups.abs().amax(-1).float() / 448).log2().ceil().exp2()
    latent = (groups / scales.to(rows.dtype)[..., None]).flatten(-2)
    if not case.records:
        return MlaCache(torch.cat([latent, rope], -1).to(_E4M3), latent_scale=scales)
    return MlaCache(
        torch.cat([part.view(torch.uint8) for part in (latent.to(_E4M3), scales, rope)], -1)
    )


def real_values(cache: MlaCache, slots: torch.Tensor) -> torch.Tensor:
    """In float64, of a cache that `cache_of` made."""
    stored = torch.as_tensor(cache.rows)
    rows = stored.view(torch.uint8).flatten(0, 1)[slots].view(stored.dtype)
    if rows.dtype == torch.uint8:
        latent, scales, rope = rows.tensor_split([LATENT, _SCALES_END], 1)
        values = torch.cat([latent.view(_E4M3).double(), rope.view(torch.bfloat16).double()], 1)
        values[:, :LATENT] *= scales.view(torch.float32).repeat_interleave(GROUP, 1)
        return values
    values = rows.double()
    if isinstance(cache.latent_scale, torch.Tensor):
        values[:, :LATENT] *= cache.latent_scale.flatten(0, 1)[slots].repeat_interleave(GROUP, 1)
    return values


def _clone(cache: MlaCache) -> MlaCache:
    return MlaCache._make(part.clone() if torch.is_tensor(part) else part for part in cache)
