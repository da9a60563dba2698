"""The cases of `expert_layer`, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MoeCase:
    """The activations are bfloat16, and the routing is given, and uniformly random."""

    kind: str  # "bf16", "fp8block" or "w4a16"
    tokens: int
    experts: int = 128
    picks: int = 8
    width: int = 2048
    inner_width: int = 768

    @property
    def name(self) -> str:
        return f"moe-{self.kind}-{self.tokens}"


MOE_CASES = (
    MoeCase("bf16", 16),
    MoeCase("bf16", 256),
    MoeCase("bf16", 4096),
    MoeCase("fp8block", 256),
    MoeCase("w4a16", 256),
)
