"""The cases of dense and sparse MLA, their inputs, and pagewarp's way to compute them."""

from collections.abc import Callable
from functools import cached_property

import torch

from pagewarp._attention import BlockTable, Status
from pagewarp._mla import MlaPlan, sparse_mla, sparse_mla_workspace_size
from pagewarp.bench import _checks
from pagewarp.bench._deepseek_cases import MLA, MlaCase  # noqa: F401
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate

_LATENT, _ROPE, _GROUP = 512, 64, 128
_SCALE = (_LATENT + _ROPE) ** -0.5
_SCALES_END = _LATENT + 4 * _LATENT // _GROUP  # In the bytes of a record.


class MlaWorkload:
    """Standard normal data in shuffled pages. Copies hold equal values, so one reference serves."""

    def __init__(self, case: MlaCase, device: str = "cuda") -> None:
        self.case = case
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        tokens, pages = (
            case.requests * case.queries,
            case.requests * -(-case.keys // case.page_size),
        )
        table = torch.randperm(pages, generator=self._generator, device=device).int()
        kv_lens = table.new_full((case.requests,), case.keys)
        self.kv = BlockTable(table.view(case.requests, -1), kv_lens)
        self.query_indptr = torch.arange(0, tokens + 1, case.queries, device=device).int()
        offsets = torch.arange(case.page_size, device=device).int()
        all_slots = table[:, None] * case.page_size + offsets
        self._key_slots = all_slots.view(case.requests, -1)[:, : case.keys]
        self.slots = self._draw_slots(case.slots) if case.slots else None

        q = self._normal(tokens, case.heads, _LATENT + _ROPE)
        cache = self._normal(pages, case.page_size, _LATENT + _ROPE)
        cache = _records_of(cache) if case.records else cache
        self.out = q.new_empty((tokens, case.heads, _LATENT))

        if self.slots is None:
            hidden = case.queries * (case.queries - 1) // 2
            pairs = case.requests * (case.queries * case.keys - hidden)
            rows_read = case.requests * case.keys
        else:
            pairs, rows_read = self.slots.numel(), int(self.slots.flatten().bincount().bool().sum())
        input_bytes = q.nbytes + rows_read * cache.shape[-1] * cache.itemsize
        self.flops = 2 * pairs * case.heads * (2 * _LATENT + _ROPE)
        self.bytes_moved = input_bytes + self.out.nbytes
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        self.inputs = [(q, cache), *((q.clone(), cache.clone()) for _ in range(self.copies - 1))]

    def scheduled_plan(self) -> MlaPlan:
        case = self.case
        plan = MlaPlan(
            heads=case.heads,
            dtype=self.out.dtype,
            page_size=case.page_size,
            max_requests=case.requests,
            max_query_tokens=len(self.out),
            max_query_len=case.queries,
            device=self.device,
        )
        plan.schedule(self.query_indptr, self.kv)
        return plan

    def candidate(self) -> Candidate:
        if self.slots is not None:
            return self._sparse_candidate(self.slots)
        plan = self.scheduled_plan()

        def call(copy: int) -> object:
            return plan.run(*self.inputs[copy], scale=_SCALE, out=self.out)

        return self._checked(call, plan.take_status)

    def error_of(self, out: torch.Tensor) -> float:
        """The worst error of a sampled row. Raises WrongResultError if it is out of bounds."""
        return _checks.check_rows(out, *self._reference, _checks.ATTENTION_BOUNDS["bfloat16"])

    def _sparse_candidate(self, slots: torch.Tensor) -> Candidate:
        size = sparse_mla_workspace_size(heads=self.case.heads, device=self.device)
        workspace, status = slots.new_empty(size.preferred, dtype=torch.uint8), slots.new_zeros(1)

        def call(copy: int) -> object:
            q, cache = self.inputs[copy]
            return sparse_mla(
                q, cache, slots, scale=_SCALE, out=self.out, status=status, workspace=workspace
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
            keys = _real_values(cache.flatten(0, 1)[self._slots_of(token)])
            weights = (q[token].double() @ keys.T * _SCALE).softmax(-1)
            exact.append(weights @ keys[:, :_LATENT])
        return torch.tensor(tokens, device=self.device), torch.stack(exact)

    def _slots_of(self, token: int) -> torch.Tensor:
        if self.slots is not None:
            return self.slots[token]
        request, query = divmod(token, self.case.queries)
        return self._key_slots[request, : self.case.keys - self.case.queries + query + 1]

    def _draw_slots(self, count: int) -> torch.Tensor:
        """Uniformly and without replacement, separately for each token."""
        shape = self.case.requests, self.case.queries, self.case.keys
        draws = torch.rand(shape, generator=self._generator, device=self.device)
        positions = draws.topk(count).indices
        return self._key_slots.gather(1, positions.flatten(1)).view(-1, count)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(
            shape, generator=self._generator, dtype=torch.bfloat16, device=self.device
        )


def _records_of(rows: torch.Tensor) -> torch.Tensor:
    """With scales that are powers of two, so the quotients are exact."""
    groups = torch.unflatten(rows[..., :_LATENT], -1, (-1, _GROUP))
    scales = (groups.abs().amax(-1).float() / 448).log2().ceil().exp2()
    latent = (groups / scales.to(rows.dtype)[..., None]).to(torch.float8_e4m3fn).flatten(-2)
    return torch.cat([part.view(torch.uint8) for part in (latent, scales, rows[..., _LATENT:])], -1)


def _real_values(rows: torch.Tensor) -> torch.Tensor:
    if rows.dtype != torch.uint8:
        return rows.double()
    scales = rows[:, _LATENT:_SCALES_END].view(torch.float32).repeat_interleave(_GROUP, -1)
    latent = rows[:, :_LATENT].view(torch.float8_e4m3fn).double() * scales
    return torch.cat([latent, rows[:, _SCALES_END:].view(torch.bfloat16).double()], -1)
