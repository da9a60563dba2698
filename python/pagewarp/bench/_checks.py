"""Float64 references, and the comparison that every timed result must pass."""

import torch

ATTENTION_BOUNDS = {"bfloat16": 0.005, "float16": 0.001, "float8_e4m3fn": 0.07}  # For each row.
FP8_BOUNDS = {"bfloat16": 0.005, "float8_e4m3fn": 0.03}  # For a last token, over all heads.
_SAMPLED_ROWS = 64


class WrongResultError(Exception):
    """An implementation's output is not that of the reference."""


def sample_rows(count: int, most: int = _SAMPLED_ROWS) -> list[int]:
    """All rows if they are few; else the first, the last and a seeded draw of the rest."""
    if count <= most:
        return list(range(count))
    draw = torch.randperm(count, generator=torch.Generator().manual_seed(count))
    return sorted({0, count - 1, *draw[: most - 2].tolist()})


def exact_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    soft_cap: float | None = None,
) -> torch.Tensor:
    """Attention of [token, head, dim] tensors in float64. `visible` is [query, key]."""
    grouped = torch.unflatten(q.double(), 1, (k.shape[1], -1))
    scores = torch.einsum("ihgd,jhd->hgij", grouped, k.double()) * q.shape[-1] ** -0.5
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    scores.masked_fill_(~visible, -torch.inf)
    return torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v.double()).flatten(1, 2)


def rounding_error(exact: torch.Tensor, dtype: torch.dtype) -> float:
    """The worst relative L2 error of a row that storing it in this type causes."""
    stored = exact.float().to(dtype).double()
    return float(((stored - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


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


def check_token(out: torch.Tensor, exact: torch.Tensor, bound: float) -> float:
    """The relative L2 error of one token's output, over all of its heads."""
    error = float((out.double() - exact).norm() / exact.norm())
    if not error < bound:
        raise WrongResultError(f"error {error:.3g} in the last token is over {bound}")
    return error
