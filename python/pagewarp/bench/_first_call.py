"""Run as a process of its own: prints the time and the error of its first attention call."""

import sys
import time

import torch

from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import COSTS


def main(case_name: str) -> None:
    """Times what an engine does first: load the library, plan, schedule, run and wait."""
    work = AttentionWorkload(next(case.batch for case in COSTS if case.name == case_name))
    work.out.fill_(torch.nan)
    torch.cuda.synchronize()
    start = time.perf_counter()
    candidate = work.candidate()
    candidate.call(0)
    torch.cuda.synchronize()
    microseconds = (time.perf_counter() - start) * 1e6
    print(microseconds, work.error_of(work.out))


if __name__ == "__main__":
    main(sys.argv[1])
