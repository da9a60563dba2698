"""The cases of `packed_gemm` with 2:4 sparse weights, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SparseCase:
    """The output is bfloat16. FP8 has scales for tokens and channels, and 4 bits groups of 128."""

    kind: str  # "fp8" or "w4"
    tokens: int
    channels: int
    depth: int

    @property
    def name(self) -> str:
        return f"sparse-{self.kind}-{self.tokens}x{self.channels}x{self.depth}"

    @property
    def dtype(self) -> str:
        return "float8_e4m3fn" if self.kind == "fp8" else "bfloat16"


SPARSE_CASES = (
    SparseCase("fp8", 16, 28672, 4096),
    SparseCase("fp8", 4096, 28672, 4096),
    SparseCase("w4", 16, 28672, 4096),
)
