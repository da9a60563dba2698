"""Two PyTorch operations that show the device's own bandwidth and rate of multiplying."""

from collections.abc import Callable

import torch

from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate


def _normal(*shape: int, dtype: torch.dtype, device: str, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype, device=device)


class ReadWorkload:
    """Sums 1 GiB of float32, or on the CPU a quarter of that."""

    def __init__(self, device: str = "cuda") -> None:
        values = _normal(1 << (26 if device == "cpu" else 28), dtype=torch.float32, device=device)
        self.copies = 1 if device == "cpu" else copies_for(values.nbytes)
        self.flops = 0
        self.bytes_moved = values.nbytes
        self._inputs = [values, *(values.clone() for _ in range(self.copies - 1))]

    def candidate(self) -> Candidate:
        total = self._inputs[0].new_empty(())
        exact = self._inputs[0].sum(dtype=torch.float64).view(1, 1)

        def check(compute: Callable[[], object]) -> float:
            total.fill_(torch.nan)
            compute()
            return check_rows(
                total.view(1, 1), torch.tensor([0], device=total.device), exact, 0.005
            )

        return Candidate(lambda copy: torch.sum(self._inputs[copy], 0, out=total), check)


class GemmWorkload:
    """Multiplies two bf16 matrices of 8192 by 8192, or on the CPU float32 ones of 1024 by 1024."""

    def __init__(self, device: str = "cuda") -> None:
        size, dtype = (1024, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
        a, b = (_normal(size, size, dtype=dtype, device=device, seed=seed) for seed in (0, 1))
        self.copies = 1 if device == "cpu" else copies_for(a.nbytes + b.nbytes)
        self.flops = 2 * size**3
        self.bytes_moved = 3 * a.nbytes
        self._inputs = [(a, b), *((a.clone(), b.clone()) for _ in range(self.copies - 1))]

    def candidate(self) -> Candidate:
        a, b = self._inputs[0]
        out = torch.empty_like(a)
        rows = torch.tensor(sample_rows(len(a)), device=a.device)
        exact = a[rows].double() @ b.double().T

        def call(copy: int) -> object:
            a, b = self._inputs[copy]
            return torch.mm(a, b.T, out=out)

        def check(compute: Callable[[], object]) -> float:
            out.fill_(torch.nan)
            compute()
            return check_rows(out, rows, exact, 0.005)

        return Candidate(call, check)
