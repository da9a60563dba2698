"""Float64 references, and the comparison that every timed result must pass."""

import torch

ATTENTION_BOUNDS = {"bfloat16": 0.005, "float16": 0.001}
_SAMPLED_ROWS = 64


class WrongResultError(Exception):
    """An implementation's output is not that of the reference."""


def sample_rows(count: int) -> list[int]:
    """All rows if they are few; else the first, the last and a seeded draw of the rest."""
    if count <= _SAMPLED_ROWS:
        return list(range(count))
    draw = torch.randperm(count, generator=torch.Generator().manual_seed(count))
    return sorted({0, count - 1, *draw[: _SAMPLED_ROWS - 2].tolist()})


def exact_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, last_keys: torch.Tensor | None
) -> torch.Tensor:
    """Attention of [token, head, dim] tensors in float64. Row i sees keys 0..last_keys[i]."""
    grouped = torch.unflatten(q.double(), 1, (k.shape[1], -1))
    scores = torch.einsum("ihgd,jhd->hgij", grouped, k.double()) * q.shape[-1] ** -0.5
    if last_keys is not None:
        hidden = torch.arange(len(k), device=k.device) > last_keys[:, None]
        scores.masked_fill_(hidden, -torch.inf)
    return torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v.double()).flatten(1, 2)


def check_rows(out: torch.Tensor, rows: torch.Tensor, exact: torch.Tensor, bound: float) -> float:
    """The worst relative L2 error along the last axis of `out[rows]`. All of `out` is finite."""
    finite = out.isfinite()
    if not finite.all():
        bad = (~finite).flatten(1).any(1).nonzero().flatten()
        raise WrongResultError(
            f"{len(bad)} of {len(out)} rows are unwritten or not finite, from row {int(bad[0])}"
        )
    errors = (out[rows].double() - exact).norm(dim=-1) / exact.norm(dim=-1)
    errors = errors.reshape(len(rows), -1).amax(1)
    worst = float(errors.max())
    if not worst < bound:
        raise WrongResultError(
            f"error {worst:.3g} in row {int(rows[errors.argmax()])}; "
            f"{int((errors >= bound).sum())} of {len(rows)} sampled rows are over {bound}"
        )
    return worst
