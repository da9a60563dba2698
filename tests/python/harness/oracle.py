"""Attention in plain float64, and the comparisons against it. Nothing here uses the library."""

import math
from types import SimpleNamespace

import torch

# The relative L2 error of a row, by the type of the queries.
BOUNDS = {
    torch.bfloat16: 0.005,
    torch.float16: 0.001,
    torch.float8_e4m3fn: 0.07,
    torch.float8_e5m2: 0.07,
}
FP8_OVERALL_BOUND = 0.03


def attend(
    q,
    k,
    v,
    *,
    causal,
    scale=None,
    window_left=None,
    soft_cap=None,
    slopes=None,
    sinks=None,
    rope=None,
    positions=None,
    first_key=0,
    mask=None,
    variant=None,
    request=0,
):
    """Returns the output and the log-sum-exp of one request, from [token, head, dim] tensors.

    A variant's hooks get tensors that broadcast to [head, query, key], or in `output` to
    [head, query, column], and `total` returns the new maximum and sum.
    """
    (queries, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    q, k, v = q.double(), k.double(), v.double()
    key_positions = first_key + torch.arange(keys, device=q.device)
    if positions is None:
        positions = first_key + torch.arange(keys - queries, keys)
    positions = positions.to(q.device)
    if rope:
        q, k = rotated(q, positions, *rope), rotated(k, key_positions, *rope)
    packed_rows = heads // kv_heads * queries
    scores = q.transpose(0, 1).reshape(kv_heads, packed_rows, dim) @ k.permute(1, 2, 0)
    scores = scores.view(heads, queries, keys) * (scale or 1 / math.sqrt(dim))
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    if slopes is not None:
        scores = scores + slopes.to(scores)[:, None, None] * (key_positions - positions[:, None])
    visible = visibility(positions, key_positions, causal, window_left, mask)

    at = _places(request, positions - first_key, keys, heads, kv_heads)
    if variant and variant.score:
        scores = variant.score(scores, at).expand(scores.shape)
    if variant and variant.keep:
        visible = visible & variant.keep(at)
    at.key = -1
    if variant and not variant.softmax:
        weights, lse = torch.where(visible, scores, 0.0), scores.new_zeros(heads, queries, 1)
    else:
        scores = scores.masked_fill(~visible, -math.inf)
        lse = _log_sum_exp(scores, sinks, variant and variant.total, at)
        weights = torch.where(scores == -math.inf, 0.0, (scores - lse).exp())
    out = weights.reshape(kv_heads, packed_rows, keys) @ v.transpose(0, 1)
    out = out.view(heads, queries, v.shape[-1])
    if variant and variant.output:
        out = variant.output(out, torch.arange(v.shape[-1], device=q.device), lse, at)
    return out.transpose(0, 1), lse[..., 0].transpose(0, 1)


def visibility(positions, key_positions, causal, window_left, mask):
    """[queries, keys]"""
    distances = positions[:, None] - key_positions
    visible = torch.ones_like(distances, dtype=torch.bool)
    if causal:
        visible &= distances >= 0
    if window_left is not None:
        visible &= distances <= window_left
    return visible if mask is None else visible & mask.to(visible.device)


def rotated(x, positions, theta, scale):
    half = x.shape[-1] // 2
    rates = theta ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half) / scale
    angles = positions[:, None, None] * rates
    first, second, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def standard_slopes(heads):
    n = 1 << (heads.bit_length() - 1)
    exponents = [8 * (h + 1) / n if h < n else 4 * (2 * (h - n) + 1) / n for h in range(heads)]
    return 2 ** -torch.tensor(exponents, dtype=torch.float64)


def rounded(values, dtype):
    """To the nearest finite value of `dtype`."""
    limit = torch.finfo(dtype).max
    return values.clamp(-limit, limit).to(dtype)


def _places(request, positions, keys, heads, kv_heads):
    queries, device = len(positions), positions.device
    query_head = torch.arange(heads, device=device)[:, None, None]
    return SimpleNamespace(
        request=request,
        query=torch.arange(queries, device=device)[:, None],
        key=torch.arange(keys, device=device),
        position=positions[:, None],
        query_head=query_head,
        kv_head=query_head // (heads // kv_heads),
        query_len=queries,
        kv_len=keys,
    )


def _log_sum_exp(scores, sinks, edit_total, at):
    lse = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(lse)[:, None, None])
    if edit_total:  # Any maximum will do, as long as the sum is relative to it.
        maximum, total = edit_total(lse, (lse > -math.inf).double(), at)
        lse = maximum + total.log()
    return lse


def assert_rows_close(actual, exact, bound, what="out"):
    """Each row's relative L2 error is under `bound`; a row that should be zero is exactly zero."""
    errors = _distances(actual, exact, what)
    errors = torch.where(errors == 0, 0.0, errors / exact.norm(dim=-1))
    _assert_all(errors < bound, f"{what}: relative error must be under {bound}", errors)


def overall_error(actual, exact):
    """The relative L2 error of all rows together."""
    distance = float(_distances(actual, exact, "out").norm())
    return distance and distance / float(exact.norm())


def _distances(actual, exact, what):
    """Each row's L2 error, less the part that the type of `actual` forces on any result."""
    assert actual.shape == exact.shape, f"{what} is {actual.shape}, not {exact.shape}"
    assert exact.numel() > 0, f"{what}: nothing to compare"
    info = torch.finfo(actual.dtype)
    if actual.itemsize == 1:
        # If x rounds with an error of r, a value within e of x rounds to within r + 2e of it.
        exact = exact.clamp(-info.max, info.max)
        rounding = (exact.to(actual.dtype).double() - exact).norm(dim=-1)
        return ((actual.double() - exact).norm(dim=-1) - rounding).clamp(min=0) / 2
    underflow = max(info.tiny * info.eps, 1e-35) * (exact != 0).sum(-1).sqrt()
    return ((actual.double() - exact).norm(dim=-1) - underflow).clamp(min=0)


def assert_lse_close(actual, exact, bound, what="lse"):
    """A difference of `bound` in the logarithm is that relative error in the sum."""
    assert actual.shape == exact.shape, f"{what} is {actual.shape}, not {exact.shape}"
    assert exact.numel() > 0, f"{what}: nothing to compare"
    close = torch.isclose(actual.double(), exact, atol=bound, rtol=2e-6)
    _assert_all(close, f"{what}: difference must be under {bound}", actual.double() - exact)


def assert_same_bits(first, second):
    assert first.numel() > 0, "nothing to compare"
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    _assert_all(bits(first) == bits(second), "bits must be equal", first.double() - second.double())


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def _assert_all(good, rule, values):
    """Says where the failures lie along each axis, which often names the guilty tile or warp."""
    if good.all():
        return
    places = (~good).nonzero()
    first = tuple(places[0].tolist())
    spans = ", ".join(f"{int(axis.min())}..{int(axis.max())}" for axis in places.T)
    raise AssertionError(
        f"{rule}; {len(places)} of {good.numel()} fail, within [{spans}]; "
        f"the first is {float(values[first]):.4g} at {list(first)}; "
        f"{int(values[~good].isnan().sum())} are NaN"
    )
