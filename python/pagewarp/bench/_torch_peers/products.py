"""The peers of the matrix products."""

from functools import partial

import torch

from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._gemm import GemmWorkload
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._packed import PackedWorkload
from pagewarp.bench._sparse import SparseWorkload
from pagewarp.bench._torch_peers.common import ROW_BOUND, Peers, allocating, copies_of, cycling
from pagewarp.bench._workload import Candidate

_BLOCK = 128
_FP8_CHANNELS = 16  # `_scaled_mm` takes multiples of this.
_LEAST_INT8_TOKENS = 17
_MOST_INT4_TOKENS = 256  # That kernel is for decoding, and reads the weights for each 16 tokens.
_INT4_INNER_TILES = 8


def of_scaled(work: GemmWorkload) -> Peers:
    case = work.case
    if case.kind == "int8":
        takes = case.tokens >= _LEAST_INT8_TOKENS
        return {"torch-no-scales": partial(_unscaled, work)} if takes else {}
    if case.channels % _FP8_CHANNELS:
        return {}
    if case.kind == "fp8":
        return {
            "torch-row-scales": partial(_scaled, work),
            "torch-one-scale": partial(_unscaled, work),
        }
    peers: Peers = {"torch-one-scale": lambda: _unscaled(_plain_fp8(work))}
    # cuBLAS wants each run of scales aligned to 16 bytes.
    if case.tokens % 4 == case.depth % (4 * _BLOCK) == case.channels % _BLOCK == 0:
        peers["torch-block-scales"] = partial(_scaled, work)
    return peers


def of_packed(work: PackedWorkload) -> Peers:
    peers: Peers = {"torch-bf16": partial(_bf16, work)}
    if work.case.tokens <= _MOST_INT4_TOKENS:
        peers["torch-int4"] = partial(_int4, work)
    return peers


def of_sparse(work: SparseWorkload) -> Peers:
    if work.case.kind == "w4":
        return {"torch-bf16": partial(_bf16, work)}
    if work.case.channels % _FP8_CHANNELS:
        return {}
    return {"torch-dense-fp8": lambda: _scaled(_plain_fp8(work))}


def _plain_fp8(work: GemmWorkload | SparseWorkload) -> GemmWorkload:
    case = work.case
    return GemmWorkload(GemmCase("fp8", case.tokens, case.channels, case.depth), work.device)


def _scaled(work: GemmWorkload) -> Candidate:
    def compute(copy: int) -> list[torch.Tensor]:
        scales = work.a_scales, work.weight_scales.T
        return [torch._scaled_mm(work.a, work.weights[copy].T, *scales, out_dtype=torch.bfloat16)]

    return cycling(allocating(compute, partial(_error, work)), work.copies)


def _unscaled(work: GemmWorkload) -> Candidate:
    """The scales are applied afterwards, and only for the check."""
    one = work.a_scales.new_ones(())

    def compute(copy: int) -> list[torch.Tensor]:
        if work.case.kind == "int8":
            return [torch._int_mm(work.a, work.weights[copy].T)]
        return [torch._scaled_mm(work.a, work.weights[copy].T, one, one, out_dtype=torch.bfloat16)]

    def error_of(out: torch.Tensor) -> float:
        return _error(work, (out * work.a_scales).mul_(work.weight_scales.T))

    return cycling(allocating(compute, error_of), work.copies)


def _bf16(work: PackedWorkload | SparseWorkload) -> Candidate:
    """cuBLAS, on operands of its own."""
    case = work.case
    a, first = (
        torch.randn(rows, case.depth, dtype=torch.bfloat16, device=work.a.device)
        for rows in (case.tokens, case.channels)
    )
    weights = copies_of(first, work.copies)

    def error_of(out: torch.Tensor) -> float:
        rows = torch.tensor(sample_rows(case.tokens), device=a.device)
        return check_rows(out, rows, a[rows].double() @ first.double().T, ROW_BOUND)

    return allocating(lambda copy: [torch.mm(a, weights[copy].T)], error_of)


def _int4(work: PackedWorkload) -> Candidate:
    words, scales = (part.to(work.a.device) for part in work.checkpoint)
    pairs = words.view(torch.uint8)
    # PyTorch has a pair's first code in the high bits.
    first = torch._convert_weight_to_int4pack((pairs << 4) | (pairs >> 4), _INT4_INNER_TILES)
    weights = copies_of(first, work.copies)
    steps_and_zeros = copies_of(torch.stack([scales.T, torch.zeros_like(scales.T)], 2), work.copies)

    def compute(copy: int) -> list[torch.Tensor]:
        return [torch._weight_int4pack_mm(work.a, weights[copy], _BLOCK, steps_and_zeros[copy])]

    return allocating(compute, partial(_error, work))


def _error(work: GemmWorkload | PackedWorkload, out: torch.Tensor) -> float:
    return check_rows(out, work.rows, work.exact, ROW_BOUND)
