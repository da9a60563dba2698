"""The cases of `scaled_gemm`, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmCase:
    """The output is bfloat16. Scales are for tokens and channels, except in "fp8block"."""

    kind: str  # "fp8", "int8" or "fp8block"
    tokens: int
    channels: int
    depth: int
    fast_sums: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.tokens}x{self.channels}x{self.depth}" + "-fast" * self.fast_sums

    @property
    def dtype(self) -> str:
        return "int8" if self.kind == "int8" else "float8_e4m3fn"


GEMM_CASES = (
    GemmCase("fp8", 1, 28672, 4096),
    GemmCase("fp8", 16, 28672, 4096),
    GemmCase("fp8", 128, 28672, 4096),
    GemmCase("fp8", 16, 4096, 14336),
    GemmCase("fp8", 4096, 28672, 4096),
    GemmCase("int8", 128, 28672, 4096),
    GemmCase("int8", 4096, 28672, 4096),
    GemmCase("fp8block", 16, 4096, 14336),
    GemmCase("fp8block", 4096, 28672, 4096),
)
