"""How each peer's job compares with pagewarp's."""

from typing import Literal

from pagewarp.bench._cases import AttentionCase, Case

Job = Literal["same", "easier", "wider"]
"""An easier job has contiguous keys, or fewer scales. A wider one has the operands in a wider or a
dense format: more bytes to read, and nothing to unpack."""

_ON_CONTIGUOUS_KEYS = ("torch-flash", "torch-cudnn", "torch-varlen", "torch-float32")
_JOBS: dict[str, Job] = {
    "flashinfer-fa2": "same",
    "flashinfer-fa3": "same",
    "flashinfer-decode": "same",
    "torch-eager": "same",
    "torch-topk": "same",
    "torch-sort": "same",
    "torch-row-scales": "same",
    "torch-block-scales": "same",
    "torch-int4": "same",
    "torch-grouped": "same",
    "torch-contiguous": "easier",
    "torch-one-scale": "easier",
    "torch-no-scales": "easier",
    "torch-bf16": "wider",
    "torch-dense-fp8": "wider",
}


def job_of(case: Case, peer: str) -> Job:
    if peer in _ON_CONTIGUOUS_KEYS:
        return "same" if isinstance(case, AttentionCase) and not case.page_size else "easier"
    return _JOBS[peer]
