"""The peer of the layer of experts."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import silu

from pagewarp.bench._checks import check_rows
from pagewarp.bench._moe import MoeWorkload
from pagewarp.bench._torch_peers.common import ROW_BOUND, Peers, allocating, cycling
from pagewarp.bench._workload import Candidate


def of_experts(work: MoeWorkload) -> Peers:
    if work.case.kind == "bf16":
        return {"torch-grouped": partial(_grouped, work)}
    plain = replace(work.case, kind="bf16")
    return {"torch-bf16": lambda: _grouped(MoeWorkload(plain, work.device))}


def _grouped(work: MoeWorkload) -> Candidate:
    case = work.case
    experts = torch.arange(case.experts, dtype=torch.int32, device=work.x.device)
    places = torch.arange(case.tokens * case.picks, device=work.x.device)
    shares = work.weights.to(work.x.dtype).unsqueeze(1)

    def compute(copy: int) -> list[torch.Tensor]:
        gate_up, down = (torch.as_tensor(stored[copy]).mT for stored in work.stored)
        ids, order = work.ids.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        rows = work.x.index_select(0, order // case.picks)
        gate, up = torch._grouped_mm(rows, gate_up, ends).chunk(2, 1)
        rows = torch._grouped_mm(silu(gate) * up, down, ends)
        picks = rows.index_select(0, torch.empty_like(order).scatter_(0, order, places))
        return [torch.bmm(shares, picks.view(case.tokens, case.picks, -1)).squeeze(1)]

    candidate = allocating(compute, lambda out: check_rows(out, work.rows, work.exact, ROW_BOUND))
    return cycling(candidate, work.copies)
