"""The cases of `packed_gemm` with 4-bit weights, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PackedCase:
    """Symmetric weights in groups of 128. Activations and output are bfloat16."""

    tokens: int
    channels: int
    depth: int

    @property
    def name(self) -> str:
        return f"w4a16-{self.tokens}x{self.channels}x{self.depth}"


PACKED_CASES = (
    PackedCase(1, 28672, 4096),
    PackedCase(16, 28672, 4096),
    PackedCase(16, 4096, 14336),
    PackedCase(128, 28672, 4096),
    PackedCase(4096, 28672, 4096),
)
