"""vLLM's custom operations, on top of pagewarp's own. It needs PyTorch.

Write `from pagewarp import vllm as ops`. Nothing here waits for the GPU.
"""

from pagewarp.vllm._gemm import cutlass_scaled_mm, cutlass_scaled_mm_azp
from pagewarp.vllm._routing import grouped_topk, topk_sigmoid, topk_softmax

__all__ = [
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "grouped_topk",
    "topk_sigmoid",
    "topk_softmax",
]
