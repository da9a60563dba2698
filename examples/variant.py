"""Sigmoid attention with a bias for each head, as a variant, checked against plain PyTorch.

Each key's weight is sigmoid(score + bias), and the weights are not normalised.
"""

import math

import torch

import pagewarp

QUERY_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 128
TOKENS = 500

SOURCE = """
float score(float score, Place at) {
  return 1.0f / (1.0f + expf(-(score + bias[at.query_head])));
}
"""


def expected(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The causal result, in float64."""
    keys, values = (rows.double().repeat_interleave(QUERY_HEADS // KV_HEADS, 1) for rows in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), keys) / math.sqrt(HEAD_DIM)
    weights = (scores + bias[:, None, None]).sigmoid().tril()
    return torch.einsum("hij,jhd->ihd", weights, values)


def main() -> None:
    sigmoid = pagewarp.Variant(SOURCE, tensors={"bias": torch.float32}, softmax=False)
    if not torch.cuda.is_available():
        print("A variant is compiled into the GPU kernels, so it needs a GPU; PyTorch finds none.")
        return

    torch.manual_seed(0)
    q = torch.randn(TOKENS, QUERY_HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, TOKENS, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    bias = torch.randn(QUERY_HEADS, device="cuda") - math.log(TOKENS)

    out = pagewarp.attention(q, k, v, causal=True, variant=sigmoid, variant_args={"bias": bias})

    exact = expected(q, k, v, bias)
    error = ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
    print(f"sigmoid attention over {TOKENS} tokens: worst relative error {error:.4f}")
    if not error < 0.01:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
